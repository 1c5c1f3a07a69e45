#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/syntax.h"
#include "text/reply/tool_calls.h"

namespace waybill {

struct ReplyParts {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

// Splits an assistant's text into reasoning, content and tool calls, as it arrives. It looks at one
// byte at a time, so it takes linear time, and the parts do not depend on how the text is cut.
//
// Only tags in their proper place are dropped, and the newlines between such a tag and either end
// of the reasoning or content. A call comes out whole once it has proved well-formed; until then it
// is held back, and a malformed one becomes content. Copies go on independently.
class ReplyParser {
 public:
  // `tools` is the request's field. A prompt may end with a tag that the model would have written.
  ReplyParser(ReplySyntax syntax, const nlohmann::ordered_json& tools,
              std::string_view end_of_prompt);

  // Takes up where an earlier reply was cut short. None of its text comes out again, unless as part
  // of a call that it had begun.
  void Resume(std::string_view earlier_text);

  // Both add to `parts`.
  void Push(std::string_view text, ReplyParts& parts);
  // `stop` is the string or token that ended the text, if any. It may be a call's closing tag.
  void Finish(std::string_view stop, ReplyParts& parts);

 private:
  // The reasoning or the content. Newlines wait until it is known what follows them.
  struct Passage {
    void Write(std::string_view text, std::string& out);
    void Finish(std::string& out) const;

    size_t newlines = 0;
    bool beside_tag = false;
    bool begun = false;
  };

  enum class State : uint8_t { kStart, kReasoning, kContent, kCall };

  // Of the call that `held_` begins with.
  struct Call {
    size_t body = 0;  // Where its opening tag ends.
    JsonNesting json;
    bool in_value = false;  // Between GLM's tags, where others are plain text.
  };

  void TakeText(ReplyParts& parts);
  bool Expects(std::string_view tag) const;
  void Obey(std::string_view tag);
  void TakeCall(ReplyParts& parts);
  void EndCall(size_t body_end, ReplyParts& parts);
  // Gives up the first `count` held bytes as text.
  void Release(size_t count, ReplyParts& parts);
  void Drop(size_t count);

  ReplySyntax syntax_;
  std::vector<std::string_view> tags_;
  std::shared_ptr<const ArgumentTypes> types_;

  State state_ = State::kStart;
  bool in_response_ = false;
  Call call_;
  std::string held_;    // An unfinished call, or what may become a tag.
  size_t resumed_ = 0;  // How many of those bytes the earlier reply has given as text.
  Passage reasoning_;
  Passage content_;
};

}  // namespace waybill
