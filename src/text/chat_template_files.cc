#include "text/chat_template_files.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"
#include "base/files.h"
#include "base/presence.h"
#include "text/settings_files.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kConfigFile = "tokenizer_config.json";

std::optional<TemplateSource> ReadIfPresent(const fs::path& path) {
  if (!IsPresent(path)) return std::nullopt;
  std::string text = ReadTextFile(path);
  if (text.empty()) {
    throw FileError(fmt::format("{} is empty; download it again, or remove it", path.string()));
  }
  return TemplateSource{std::move(text), path};
}

bool HasString(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string();
}

TemplateSources ReadFromConfig(const fs::path& path) {
  Json config = ReadJsonIfPresent(path);
  const Json& field = config["chat_template"];
  const std::string origin = fmt::format("`chat_template` in {}", path.string());
  if (field.is_string()) return {.standard = TemplateSource{field, origin}};
  TemplateSources sources;
  for (const Json& entry : field) {
    if (!HasString(entry, "name") || !HasString(entry, "template")) {
      throw FileError(origin +
                      " must be a string, or a list of objects with a name and a template");
    }
    if (entry["name"] == "default") sources.standard = {entry["template"], origin};
    if (entry["name"] == "tool_use") sources.tool_use = {entry["template"], origin};
  }
  return sources;
}

void AddTokens(const Json& object, std::map<std::string, std::string>& tokens) {
  for (const auto& [name, token] : object.items()) {
    if (!name.ends_with("_token")) continue;
    if (const std::optional<std::string> text = TokenText(token)) tokens[name] = *text;
  }
}

}  // namespace

TemplateSources ReadTemplateSources(const fs::path& model_folder) {
  TemplateSources sources{
      .standard = ReadIfPresent(model_folder / "chat_template.jinja"),
      .tool_use = ReadIfPresent(model_folder / "additional_chat_templates" / "tool_use.jinja")};
  return sources.standard ? sources : ReadFromConfig(model_folder / kConfigFile);
}

std::map<std::string, std::string> ReadSpecialTokens(const fs::path& model_folder) {
  Json config = ReadJsonIfPresent(model_folder / kConfigFile);
  std::map<std::string, std::string> tokens;
  AddTokens(config, tokens);
  AddTokens(config["extra_special_tokens"], tokens);
  if (!config.contains("added_tokens_decoder")) {
    AddTokens(ReadJsonIfPresent(model_folder / "special_tokens_map.json"), tokens);
  }
  return tokens;
}

}  // namespace waybill
