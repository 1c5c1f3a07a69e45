#include "text/utf8.h"

#include <algorithm>
#include <cstdint>

namespace waybill {
namespace {

bool IsContinuation(char byte) { return (byte & 0xc0) == 0x80; }

// 0 for a byte that begins no character.
size_t CharacterLength(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xc2) return 0;
  if (lead < 0xe0) return 2;
  if (lead < 0xf0) return 3;
  return lead < 0xf5 ? 4 : 0;
}

// Rules out overlong forms, surrogates and whatever lies beyond U+10FFFF.
bool SecondByteFits(uint8_t lead, uint8_t second) {
  if (lead == 0xe0) return second >= 0xa0;
  if (lead == 0xed) return second < 0xa0;
  if (lead == 0xf0) return second >= 0x90;
  return lead != 0xf4 || second < 0x90;
}

// The longest start of some bytes that begins a character, or else their first byte.
struct Part {
  size_t length;
  bool whole;
};

Part FirstPart(std::string_view bytes) {
  const size_t wanted = CharacterLength(bytes[0]);
  size_t length = 1;
  while (length < std::min(wanted, bytes.size()) && IsContinuation(bytes[length]) &&
         SecondByteFits(bytes[0], bytes[1])) {
    ++length;
  }
  return {.length = length, .whole = length == wanted};
}

}  // namespace

bool IsUtf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const Part part = FirstPart(bytes);
    if (!part.whole) return false;
    bytes.remove_prefix(part.length);
  }
  return true;
}

std::string RepairUtf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Part part = FirstPart(bytes);
    text += part.whole ? bytes.substr(0, part.length) : kReplacementCharacter;
    bytes.remove_prefix(part.length);
  }
  return text;
}

size_t UnfinishedUtf8Length(std::string_view bytes) {
  for (size_t length = 1; length <= std::min<size_t>(3, bytes.size()); ++length) {
    const std::string_view tail = bytes.substr(bytes.size() - length);
    if (CharacterLength(tail[0]) > length && FirstPart(tail).length == length) return length;
  }
  return 0;
}

std::string_view FirstCharacter(std::string_view text) {
  return text.substr(0, CharacterLength(text[0]));
}

std::string_view LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while (IsContinuation(text[start])) --start;
  return text.substr(start);
}

}  // namespace waybill
