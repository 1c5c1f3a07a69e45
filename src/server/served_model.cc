#include "server/served_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "text/tokenizer.h"
#include "text/utf8.h"

namespace waybill {
namespace {

void LogDefaults(const SamplingParams& defaults) {
  const SamplingParams neutral;
  std::string taken;
  const auto note = [&](std::string_view name, auto SamplingParams::* field) {
    if (defaults.*field == neutral.*field) return;
    taken += fmt::format("{}{} {}", taken.empty() ? "" : ", ", name, defaults.*field);
  };
  note("temperature", &SamplingParams::temperature);
  note("top_k", &SamplingParams::top_k);
  note("top_p", &SamplingParams::top_p);
  note("min_p", &SamplingParams::min_p);
  note("repetition_penalty", &SamplingParams::repetition_penalty);
  if (taken.empty()) return;
  spdlog::info("requests that do not set them get these from generation_config.json: {}", taken);
}

ReplySyntax ChooseSyntax(const ServerOptions& options,
                         const std::optional<ChatTemplate>& chat_template) {
  const ReplySyntax own = chat_template ? SyntaxOf(*chat_template) : ReplySyntax();
  return {.calls = options.tool_call_parser.value_or(own.calls),
          .reasoning = options.reasoning_parser.value_or(own.reasoning)};
}

}  // namespace

RoutingShape RoutingShapeOf(const EngineInfo& info) {
  return {.layers = info.shape.layers,
          .moe_layers = info.moe_layers,
          .experts = info.shape.experts,
          .shared_experts = info.shared_experts,
          .top_k = info.shape.top_k,
          .max_model_len = info.max_model_len,
          .positions = info.options.record_positions};
}

ServedModel::ServedModel(ServerOptions options, const EngineInfo& info,
                         std::optional<ChatTemplate> chat_template)
    : options_(std::move(options)),
      info_(info),
      chat_template_(std::move(chat_template)),
      reply_syntax_(ChooseSyntax(options_, chat_template_)),
      routing_shape_(RoutingShapeOf(info)) {
  if (name().empty()) options_.served_model_name = info.options.model.string();
  options_.served_model_name = RepairUtf8(name());  // A folder's name may be any bytes.
  const std::vector<std::string_view> tags = TagsOf(reply_syntax_);
  for (TokenId token = 0; token < vocabulary().size(); ++token) {
    const std::string_view bytes = vocabulary().Bytes(token);
    longest_token_ = std::max(longest_token_, bytes.size());
    if (vocabulary().IsSpecial(token) && std::ranges::count(tags, bytes) > 0) {
      special_tags_.push_back(token);
    }
  }
  if (!tags.empty()) spdlog::info("chat replies are parsed for {}", fmt::join(tags, " "));
  LogDefaults(info_.sampling_defaults);
}

const Vocabulary& ServedModel::vocabulary() const {
  return info_.tokenizer ? info_.tokenizer->vocabulary() : no_vocabulary_;
}

const ChatTemplate& ServedModel::chat_template() const {
  if (chat_template_) return *chat_template_;
  throw RequestError("messages",
                     "messages need a chat template, and this model has none; start the server "
                     "with --chat-template, or send prompt_token_ids");
}

std::vector<TokenId> ServedModel::Encode(const std::string& field, std::string_view text,
                                         bool add_special_tokens) const {
  if (!info_.tokenizer) {
    throw RequestError(
        field, fmt::format("{} is text, but this model has no tokenizer; send token ids", field));
  }
  if (text.size() > longest_token_ * info_.max_model_len) {
    throw RequestError(field, fmt::format("{} has {} bytes, which cannot fit the context length of "
                                          "{} tokens; shorten it",
                                          field, text.size(), info_.max_model_len));
  }
  return info_.tokenizer->Encode(text, add_special_tokens);
}

}  // namespace waybill
