#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace waybill {

// Turns a conversation into a prompt, exactly as transformers' apply_chat_template does.
// Immutable, so any number of threads may render at once; copies share the parsed template.
class ChatTemplate {
 public:
  // The time that a template's strftime_now() prints, in the local zone.
  using Clock = std::function<std::chrono::system_clock::time_point()>;

  // Takes `flag`, the value of --chat-template (a file's name or a template's text), unless it is
  // empty; else the folder's chat_template.jinja; else the one in its tokenizer_config.json.
  // Empty if there is none. Throws ConfigError for a bad flag and FileError for a bad file.
  static std::optional<ChatTemplate> Load(const std::filesystem::path& model_folder,
                                          const std::string& flag = "",
                                          Clock clock = std::chrono::system_clock::now);

  // The arguments are a request's `messages`, `tools` and `chat_template_kwargs`; the last two may
  // be null. Tool calls whose `arguments` are a string of JSON reach the template parsed.
  // Throws RequestError if an argument is malformed or the template refuses or fails on it.
  std::string Render(const nlohmann::ordered_json& messages, const nlohmann::ordered_json& tools,
                     bool add_generation_prompt, const nlohmann::ordered_json& variables) const;

  // Whether the template's own text holds `text`.
  bool Mentions(std::string_view text) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace waybill
