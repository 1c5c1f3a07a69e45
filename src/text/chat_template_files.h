// What a model's folder says about chat, read as transformers reads it. Both throw FileError.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace waybill {

struct TemplateSource {
  std::string text;
  std::string origin;  // For messages.
};

struct TemplateSources {
  std::optional<TemplateSource> standard;
  std::optional<TemplateSource> tool_use;  // Takes the other's place in a chat that has tools.
};

TemplateSources ReadTemplateSources(const std::filesystem::path& model_folder);

// The text of each special token, by a name such as "bos_token".
std::map<std::string, std::string> ReadSpecialTokens(const std::filesystem::path& model_folder);

}  // namespace waybill
