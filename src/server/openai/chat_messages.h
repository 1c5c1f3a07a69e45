#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/generation/job.h"
#include "server/json/fields.h"
#include "server/json/writer.h"
#include "server/served_model.h"
#include "text/reply/parser.h"

namespace waybill {

// The parser that each of a chat's choices starts from. Requires that `item` has its prompt, whose
// last `resumed` tokens are an earlier output. Makes the item's text keep the tags that are special
// tokens. Throws RequestError.
ReplyParser ReadReplyParser(JsonObject& fields, const ServedModel& model, bool prompt_is_ids,
                            size_t resumed, JobItem& item);

// Writes what the choices of one chat say.
class ChatMessages {
 public:
  // `vocabulary` must outlive this.
  ChatMessages(const Vocabulary& vocabulary, ReplyParser parser);

  // "content" and, where the news settles any, "reasoning_content" and "tool_calls". Requires each
  // choice's news once, and in order.
  void Write(JsonWriter& json, const Results& results, const ChoiceNews& news, bool streamed);

  bool CalledTools(int index) const { return choices_[index].calls > 0; }

 private:
  struct Choice {
    ReplyParser parser;
    int calls = 0;
  };

  const Vocabulary& vocabulary_;
  std::vector<Choice> choices_;
  uint64_t next_id_;
};

}  // namespace waybill
