#include "image/image.h"

#include <fmt/format.h>
#include <openssl/sha.h>

#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"

namespace waybill {

Image::Image(Bitmap bitmap) : bitmap_(std::make_shared<const Bitmap>(std::move(bitmap))) {
  const auto& [height, width, rgb] = *bitmap_;
  if (height <= 0 || width <= 0 || height % kCellSide != 0 || width % kCellSide != 0 ||
      rgb.size() != Product(height, width, kChannels)) {
    throw RequestError("images",
                       fmt::format("an image is {}x{} with {} bytes, but must be RGB with "
                                   "sides that are multiples of {}",
                                   width, height, rgb.size(), kCellSide));
  }
  key_ = {.rows = height / kCellSide, .columns = width / kCellSide};
  SHA256(rgb.data(), rgb.size(), key_.sha256.data());
}

}  // namespace waybill
