#include "checkpoint/hub_settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "base/errors.h"
#include "base/files.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

std::string Variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

fs::path PathVariable(const char* name, const fs::path& fallback) {
  const std::string path = Variable(name, fallback);
  return path == "~" || path.starts_with("~/") ? Variable("HOME", ".") + path.substr(1) : path;
}

bool IsTrue(std::string value) {
  for (char& c : value) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

std::string ReadToken(const fs::path& file) {
  std::string token = Variable("HF_TOKEN", Variable("HUGGING_FACE_HUB_TOKEN"));
  std::error_code unreachable;
  if (token.empty() && fs::is_regular_file(file, unreachable)) token = ReadTextFile(file);
  constexpr const char* kSpace = " \t\r\n";
  token.erase(token.find_last_not_of(kSpace) + 1);
  token.erase(0, token.find_first_not_of(kSpace));
  if (!std::ranges::all_of(token, [](unsigned char c) { return std::isgraph(c) != 0; })) {
    throw FileError("the token in HF_TOKEN or " + file.string() +
                    " has a space or a control character in it; copy it again");
  }
  return token;
}

}  // namespace

HubSettings ReadHubSettings() {
  const fs::path home =
      PathVariable("HF_HOME", PathVariable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  std::string endpoint = Variable("HF_ENDPOINT", "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return {
      .cache = PathVariable("HF_HUB_CACHE", PathVariable("HUGGINGFACE_HUB_CACHE", home / "hub")),
      .endpoint = endpoint,
      .token = ReadToken(PathVariable("HF_TOKEN_PATH", home / "token")),
      .offline = IsTrue(Variable("HF_HUB_OFFLINE", Variable("TRANSFORMERS_OFFLINE")))};
}

}  // namespace waybill
