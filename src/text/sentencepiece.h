#pragma once

#include <filesystem>

#include "text/bpe/pipeline.h"

namespace waybill {

// Reads tokenizer.model and, of added_tokens.json, tokenizer_config.json and
// special_tokens_map.json, those that are there. Throws FileError.
bpe::Pipeline ReadSentencePiece(const std::filesystem::path& folder);

}  // namespace waybill
