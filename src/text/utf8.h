#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace waybill {

constexpr std::string_view kReplacementCharacter = "\xef\xbf\xbd";  // U+FFFD

bool IsUtf8(std::string_view bytes);

// Replaces each maximal ill-formed part with U+FFFD, as Python and Rust do.
std::string RepairUtf8(std::string_view bytes);

// How many of the last bytes begin a character that more bytes could finish: 0 to 3.
size_t UnfinishedUtf8Length(std::string_view bytes);

// The bytes of the first or last character. Requires valid UTF-8 that is not empty.
std::string_view FirstCharacter(std::string_view text);
std::string_view LastCharacter(std::string_view text);

}  // namespace waybill
