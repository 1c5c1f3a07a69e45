#include "text/bpe/byte_spelling.h"

#include <fmt/format.h>

#include <array>
#include <charconv>

namespace waybill::bpe {
namespace {

constexpr int kAlphabetEnd = 0x144;

// A printable byte stands for itself; the others take the code points from U+0100 on, in order.
constexpr auto kPointOfByte = [] {
  std::array<int, 256> points{};
  int next = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    points[byte] = printable ? byte : next++;
  }
  return points;
}();

constexpr auto kByteOfPoint = [] {
  std::array<int, kAlphabetEnd> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kPointOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string SpellByteLevel(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) {
    const int point = kPointOfByte[byte];
    if (point < 0x80) {
      spelling += static_cast<char>(point);
    } else {
      spelling += static_cast<char>(0xc0 | point >> 6);
      spelling += static_cast<char>(0x80 | (point & 0x3f));
    }
  }
  return spelling;
}

std::optional<std::string> ReadByteLevel(std::string_view spelling) {
  std::string bytes;
  for (size_t i = 0; i < spelling.size(); ++i) {
    int point = static_cast<uint8_t>(spelling[i]);
    // The lead of a longer character sets bit 5, which takes `point` beyond the alphabet.
    if (point >= 0x80) point = (point & 0x3f) << 6 | (spelling[++i] & 0x3f);
    if (point >= kAlphabetEnd || kByteOfPoint[point] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfPoint[point]);
  }
  return bytes;
}

std::string SpellFallbackByte(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<uint8_t> ReadFallbackByte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) {
    return std::nullopt;
  }
  uint8_t byte = 0;
  if (std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5])
    return std::nullopt;
  return byte;
}

}  // namespace waybill::bpe
