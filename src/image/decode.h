// PNG and JPEG, to the bytes that Pillow's convert("RGB") gives. Alpha is dropped, and colour
// profiles and EXIF's rotation are ignored.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/errors.h"
#include "image/image.h"

namespace waybill {

// Its message follows the name of the field that held the image.
class ImageError : public Error {
 public:
  using Error::Error;
};

// Checked from the header, before any memory is taken for pixels.
constexpr int64_t kMaxDecodedPixels = 1 << 26;
constexpr int kMaxAspectRatio = 200;

// The file in a `data:` URL, or in bare base64. Throws ImageError.
std::string ReadInlineFile(std::string_view url);

// Throws ImageError.
Bitmap DecodeImage(std::string_view file);

}  // namespace waybill
