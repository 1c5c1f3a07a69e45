// image_driver LEAST MOST: scales the inline image on standard input to that range of pixels, and
// writes it as a PPM file.
#include <iostream>
#include <string>

#include "image/decode.h"
#include "image/resize.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw waybill::Error("usage: image_driver LEAST MOST");
  const waybill::PixelRange range = {std::stoi(argv[1]), std::stoi(argv[2])};
  std::string url;
  std::getline(std::cin, url);
  const waybill::Image image =
      FitToCells(waybill::DecodeImage(waybill::ReadInlineFile(url)), range);
  if (image.cells() > MostCells(range)) throw waybill::Error("the image has too many cells");
  const auto& [height, width, rgb] = image.bitmap();
  std::cout << "P6 " << width << ' ' << height << " 255\n" << std::string(rgb.begin(), rgb.end());
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
