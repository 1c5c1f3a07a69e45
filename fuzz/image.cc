// A request's image. The input is taken both for a data: URL and for the file in one.
#include "harness.h"
#include "image/decode.h"
#include "image/resize.h"
#include "replay/encoding.h"

namespace waybill::fuzz {
namespace {

// Small, so that inputs are scaled both ways and none takes long.
constexpr PixelRange kRange{.most = 12 * kCellSide * kCellSide};
constexpr size_t kMaxScaledBytes = 1 << 20;

void CheckUrl(std::string_view input) {
  Accepts<ImageError>([&] { ReadInlineFile(input); });
  const std::string quoted = QuotedBase64(input);
  const std::string url = "data:image/png;base64," + quoted.substr(1, quoted.size() - 2);
  Require(ReadInlineFile(url) == input, "a file comes back from its URL");
}

}  // namespace

void Run(std::string_view input) {
  CheckUrl(input);
  Bitmap bitmap;
  if (!Accepts<ImageError>([&] { bitmap = DecodeImage(input); })) return;
  if (bitmap.rgb.size() > kMaxScaledBytes) return;
  const int cells = FitToCells(std::move(bitmap), kRange).cells();
  Require(cells > 0 && cells <= MostCells(kRange), "an image's cells are within their bound");
}

}  // namespace waybill::fuzz
