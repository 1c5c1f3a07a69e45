// The two ways in which a vocabulary, being text, spells raw bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace waybill::bpe {

// GPT-2's: each byte as one printable character.
std::string SpellByteLevel(std::string_view bytes);
// Nothing if `spelling`, which must be valid UTF-8, has a character that stands for no byte.
std::optional<std::string> ReadByteLevel(std::string_view spelling);

// SentencePiece's: a token such as <0x0A>.
std::string SpellFallbackByte(uint8_t byte);
std::optional<uint8_t> ReadFallbackByte(std::string_view spelling);

}  // namespace waybill::bpe
