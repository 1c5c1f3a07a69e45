// The small JSON files beside a tokenizer, such as tokenizer_config.json.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/files.h"
#include "base/presence.h"

namespace waybill {

// An empty object if there is no such file. Throws FileError.
inline nlohmann::json ReadJsonIfPresent(const std::filesystem::path& path) {
  return IsPresent(path) ? ReadJsonFile(path) : nlohmann::json::object();
}

// They name a token by its text, or by an object that holds the text.
inline std::optional<std::string> TokenText(const nlohmann::json& token) {
  const nlohmann::json& content = token.contains("content") ? token["content"] : token;
  return content.is_string() ? std::optional(content.get<std::string>()) : std::nullopt;
}

}  // namespace waybill
