#include "image/decode.h"

#include <fmt/format.h>
#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "base/arithmetic.h"

namespace waybill {
namespace {

// Each scan of a progressive JPEG costs a pass over all pixels. Encoders write about ten.
constexpr int kMaxJpegScans = 64;

[[noreturn]] void RefuseBroken(std::string_view format, std::string_view fault) {
  throw ImageError(fmt::format("the {} is broken ({}); send a whole file", format, fault));
}

Bitmap MakeRoom(int64_t height, int64_t width) {
  if (height * width > kMaxDecodedPixels) {
    throw ImageError(fmt::format("the image is {}x{}, which is over {} pixels; scale it down",
                                 width, height, kMaxDecodedPixels));
  }
  if (std::max(height, width) > kMaxAspectRatio * std::min(height, width)) {
    throw ImageError(
        fmt::format("the image is {}x{}, and one side may be at most {} times the other; crop it",
                    width, height, kMaxAspectRatio));
  }
  return {static_cast<int>(height), static_cast<int>(width),
          std::vector<uint8_t>(Product(height, width, kChannels))};
}

class PngReader {
 public:
  explicit PngReader(std::string_view file) : rest_(file) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Bitmap Read() {
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, &rest_, TakeBytes);
    // Skips text and colour profiles, which can inflate to any size.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png_, info_);
    if (png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY &&
        png_get_bit_depth(png_, info_) == 16) {
      throw ImageError("the PNG is 16-bit grey, which Pillow clips to 255; convert it to 8 bits");
    }
    Bitmap bitmap = MakeRoom(png_get_image_height(png_, info_), png_get_image_width(png_, info_));
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < bitmap.height; ++y) {
        png_read_row(png_, &bitmap.rgb[Product(y, bitmap.width, kChannels)], nullptr);
      }
    }
    return bitmap;
  }

 private:
  static void TakeBytes(png_struct* png, png_byte* to, size_t count) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
    if (count > rest.size()) RefuseBroken("PNG", "it ends early");
    std::memcpy(to, rest.data(), count);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  png_struct* png_ = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_struct*, const char* fault) { RefuseBroken("PNG", fault); },
      [](png_struct*, const char* /*warning*/) {});
  png_info* info_ = png_create_info_struct(png_);
};

Bitmap DecodeJpeg(std::string_view file) {
  const std::unique_ptr<void, void (*)(tjhandle)> owner(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  void* const jpeg = owner.get();
  if (jpeg == nullptr) throw std::bad_alloc();
  const auto check = [&](int status) {
    if (status != 0) RefuseBroken("JPEG", tj3GetErrorStr(jpeg));
  };
  const auto* bytes = reinterpret_cast<const unsigned char*>(file.data());
  check(tj3Set(jpeg, TJPARAM_STOPONWARNING, 1));
  check(tj3Set(jpeg, TJPARAM_SCANLIMIT, kMaxJpegScans));
  check(tj3DecompressHeader(jpeg, bytes, file.size()));
  if (tj3Get(jpeg, TJPARAM_JPEGWIDTH) < 1) RefuseBroken("JPEG", "it has no frame");
  const int colours = tj3Get(jpeg, TJPARAM_COLORSPACE);
  if (colours == TJCS_CMYK || colours == TJCS_YCCK) {
    throw ImageError("the JPEG is CMYK; convert it to RGB");
  }
  Bitmap bitmap = MakeRoom(tj3Get(jpeg, TJPARAM_JPEGHEIGHT), tj3Get(jpeg, TJPARAM_JPEGWIDTH));
  check(tj3Decompress8(jpeg, bytes, file.size(), bitmap.rgb.data(), /*pitch=*/0, TJPF_RGB));
  return bitmap;
}

// -1 for a character that is no digit.
int Base64Digit(char c) {
  if (c >= 'A' && c <= 'Z') return c - 'A';
  if (c >= 'a' && c <= 'z') return c - 'a' + 26;
  if (c >= '0' && c <= '9') return c - '0' + 52;
  if (c == '+') return 62;
  return c == '/' ? 63 : -1;
}

}  // namespace

std::string ReadInlineFile(std::string_view url) {
  constexpr std::string_view kEncoding = ";base64,";
  if (const size_t at = url.find(kEncoding); url.starts_with("data:") && at != url.npos) {
    url.remove_prefix(at + kEncoding.size());
  }
  std::string file;
  file.reserve(url.size() / 4 * 3);
  uint32_t bits = 0;
  int count = 0;
  for (const char c : url.substr(0, url.find_last_not_of("=\r\n") + 1)) {
    if (c == '\r' || c == '\n') continue;
    const int digit = Base64Digit(c);
    if (digit < 0) {
      throw ImageError(
          "this server fetches no URL and opens no file; send the image inline, as "
          "data:image/png;base64,...");
    }
    bits = bits << 6 | digit;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    file.push_back(static_cast<char>(bits >> count));
  }
  return file;
}

Bitmap DecodeImage(std::string_view file) {
  if (file.starts_with("\x89PNG")) return PngReader(file).Read();
  if (file.starts_with("\xff\xd8")) return DecodeJpeg(file);
  throw ImageError("the file is neither PNG nor JPEG; convert it to one of them");
}

}  // namespace waybill
