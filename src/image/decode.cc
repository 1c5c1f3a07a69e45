#include "image/decode.h"

#include <fmt/format.h>
#include <png.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>
#include <vector>

// clang-format off: the first needs <cstdio>, and the second needs the first.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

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

class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    errors_.error_exit = Refuse;
    errors_.emit_message = Judge;
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  Bitmap Read(std::string_view file) {
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_read_header(&jpeg_, /*require_image=*/TRUE);
    Bitmap bitmap = MakeRoom(jpeg_.image_height, jpeg_.image_width);
    const bool has_inks = jpeg_.num_components == kInks;
    jpeg_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&jpeg_);
    std::vector<uint8_t> inks(Product(bitmap.width, kInks));
    for (int y = 0; y < bitmap.height; ++y) {
      uint8_t* const rgb = &bitmap.rgb[Product(y, bitmap.width, kChannels)];
      uint8_t* row = has_inks ? inks.data() : rgb;
      jpeg_read_scanlines(&jpeg_, &row, 1);
      if (has_inks) MixInks(inks, rgb);
    }
    return bitmap;
  }

 private:
  static constexpr int kInks = 4;

  // As Pillow does: with no profile, and with 255 for no ink, as Adobe's programs write it.
  static void MixInks(const std::vector<uint8_t>& inks, uint8_t* rgb) {
    for (size_t pixel = 0; pixel < inks.size(); pixel += kInks) {
      for (int channel = 0; channel < kChannels; ++channel) {
        *rgb++ = (inks[pixel + channel] * inks[pixel + kChannels] + 127) / 255;
      }
    }
  }

  [[noreturn]] static void Refuse(jpeg_common_struct* jpeg) {
    std::array<char, JMSG_LENGTH_MAX> fault = {};
    jpeg->err->format_message(jpeg, fault.data());
    RefuseBroken("JPEG", fault.data());
  }

  // A negative level is a warning. Cameras and editors cause these four in whole files; the others
  // mean that the library makes pixels up.
  static void Judge(jpeg_common_struct* jpeg, int level) {
    constexpr std::array kHarmless = {JWRN_ADOBE_XFORM, JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR,
                                      JWRN_NOT_SEQUENTIAL};
    if (level < 0 && std::ranges::count(kHarmless, jpeg->err->msg_code) == 0) Refuse(jpeg);
  }

  static void LimitScans(jpeg_common_struct* jpeg) {
    if (reinterpret_cast<jpeg_decompress_struct*>(jpeg)->input_scan_number <= kMaxJpegScans) return;
    throw ImageError(fmt::format("the JPEG has over {} scans; save it again", kMaxJpegScans));
  }

  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {.progress_monitor = LimitScans};
  jpeg_decompress_struct jpeg_ = {};
};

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
  const size_t at = url.starts_with("data:") ? url.find(kEncoding) : url.npos;
  if (at != url.npos) url.remove_prefix(at + kEncoding.size());
  std::string file;
  file.reserve(url.size() / 4 * 3);
  uint32_t bits = 0;
  int count = 0;
  for (const char c : url.substr(0, url.find_last_not_of("=\r\n") + 1)) {
    if (c == '\r' || c == '\n') continue;
    const int digit = Base64Digit(c);
    if (digit < 0 && at != std::string_view::npos) {
      throw ImageError(fmt::format(
          "the image's base64 holds {:?}; send only A-Z, a-z, 0-9, + and /, and = at the end", c));
    }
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
  if (file.starts_with("\xff\xd8")) return JpegReader().Read(file);
  throw ImageError("the file is neither PNG nor JPEG; convert it to one of them");
}

}  // namespace waybill
