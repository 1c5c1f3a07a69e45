#pragma once

#include <string>
#include <string_view>

namespace waybill::bpe {

// Normalization form C as of Unicode 9, which is what `tokenizers` knows. Requires valid UTF-8.
std::string Nfc(std::string_view text);

}  // namespace waybill::bpe
