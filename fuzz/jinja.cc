// Chat templates. Parts: chat_template.jinja; a request; tokenizer_config.json.
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "harness.h"
#include "text/chat_template.h"
#include "text/utf8.h"

namespace waybill::fuzz {

void Run(std::string_view input) {
  const auto [source, body, config] = Parts<3>(input);
  PutFile("chat_template.jinja", source);
  PutFile("tokenizer_config.json", config);
  std::optional<ChatTemplate> loaded;
  Accepts<FileError>([&] { loaded = ChatTemplate::Load(Folder()); });
  if (!loaded) return;
  auto request = nlohmann::ordered_json::parse(body, nullptr, /*allow_exceptions=*/false);
  if (!request.is_object()) return;
  for (const char* key : {"messages", "tools", "variables"}) request.emplace(key, nullptr);
  Accepts<RequestError>([&] {
    const std::string prompt =
        loaded->Render(request["messages"], request["tools"], true, request["variables"]);
    Require(IsUtf8(prompt), "a prompt is UTF-8");
  });
}

}  // namespace waybill::fuzz
