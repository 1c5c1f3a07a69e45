#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "text/chat_template.h"
#include "text/vocabulary.h"

namespace waybill {

// What the dialects know of the model. Immutable.
class ServedModel {
 public:
  // Logs the sampling defaults that the checkpoint sets. `info` must outlive it.
  ServedModel(std::string name, const EngineInfo& info, std::optional<ChatTemplate> chat_template,
              LogprobMode logprobs_mode);

  const std::string& name() const { return name_; }
  const EngineInfo& info() const { return info_; }
  LogprobMode logprobs_mode() const { return logprobs_mode_; }
  // Empty for a model without a tokenizer, whose text is therefore empty too.
  const Vocabulary& vocabulary() const;

  // Throws RequestError if the model has none.
  const ChatTemplate& chat_template() const;

  // Throws RequestError, naming `field`, if there is no tokenizer or the text cannot possibly fit.
  std::vector<TokenId> Encode(const std::string& field, std::string_view text,
                              bool add_special_tokens) const;

 private:
  std::string name_;
  const EngineInfo& info_;
  std::optional<ChatTemplate> chat_template_;
  LogprobMode logprobs_mode_;
  Vocabulary no_vocabulary_;
  size_t longest_token_ = 0;
};

}  // namespace waybill
