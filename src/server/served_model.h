#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "server/server.h"
#include "text/chat_template.h"
#include "text/vocabulary.h"

namespace waybill {

RoutingShape RoutingShapeOf(const EngineInfo& info);

// What the dialects know of the model, and of how it is served. Immutable.
class ServedModel {
 public:
  // Logs the sampling defaults that the checkpoint sets. `info` must outlive it.
  ServedModel(ServerOptions options, const EngineInfo& info,
              std::optional<ChatTemplate> chat_template);

  const std::string& name() const { return options_.served_model_name; }
  const ServerOptions& options() const { return options_; }
  const EngineInfo& info() const { return info_; }
  const RoutingShape& routing_shape() const { return routing_shape_; }
  // Empty for a model without a tokenizer, whose text is therefore empty too.
  const Vocabulary& vocabulary() const;

  // Throws RequestError if the model has none.
  const ChatTemplate& chat_template() const;
  ReplySyntax reply_syntax() const { return reply_syntax_; }
  // The special tokens that spell one of that syntax's tags.
  const std::vector<TokenId>& special_tags() const { return special_tags_; }

  // Throws RequestError, naming `field`, if there is no tokenizer or the text cannot possibly fit.
  std::vector<TokenId> Encode(const std::string& field, std::string_view text,
                              bool add_special_tokens) const;

 private:
  ServerOptions options_;
  const EngineInfo& info_;
  std::optional<ChatTemplate> chat_template_;
  ReplySyntax reply_syntax_;
  std::vector<TokenId> special_tags_;
  RoutingShape routing_shape_;
  Vocabulary no_vocabulary_;
  size_t longest_token_ = 0;
};

}  // namespace waybill
