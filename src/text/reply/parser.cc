#include "text/reply/parser.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace waybill {

ReplyParser::ReplyParser(ReplySyntax syntax, const nlohmann::ordered_json& tools,
                         std::string_view end_of_prompt)
    : syntax_(syntax), tags_(TagsOf(syntax)), types_(std::make_shared<ArgumentTypes>(tools)) {
  end_of_prompt = end_of_prompt.substr(0, end_of_prompt.find_last_not_of(kJsonSpace) + 1);
  for (const std::string_view last : TagsOf({.reasoning = syntax.reasoning})) {
    if (end_of_prompt.ends_with(last)) Obey(last);
  }
}

void ReplyParser::Resume(std::string_view earlier_text) {
  ReplyParts given;
  Push(earlier_text, given);
  resumed_ = held_.size();
  reasoning_.newlines = content_.newlines = 0;
}

void ReplyParser::Push(std::string_view text, ReplyParts& parts) {
  for (const char byte : text) {
    held_ += byte;
    state_ == State::kCall ? TakeCall(parts) : TakeText(parts);
  }
}

void ReplyParser::Finish(std::string_view stop, ReplyParts& parts) {
  if (state_ == State::kCall && stop.find(tag::kEndCall) != std::string_view::npos) {
    EndCall(held_.size(), parts);
  }
  Release(held_.size(), parts);
  reasoning_.Finish(parts.reasoning);
  content_.Finish(parts.content);
}

void ReplyParser::TakeText(ReplyParts& parts) {
  if (held_.back() == '<') return Release(held_.size() - 1, parts);
  for (const std::string_view candidate : tags_) {
    if (!candidate.starts_with(held_) || !Expects(candidate)) continue;
    if (candidate.size() == held_.size()) Obey(candidate);
    return;
  }
  Release(held_.size(), parts);
}

bool ReplyParser::Expects(std::string_view tag) const {
  if (state_ == State::kReasoning) {
    return tag == tag::kEndThink || (tag == tag::kThink && !reasoning_.begun);
  }
  if (tag == tag::kThink) return state_ == State::kStart && !content_.begun;
  if (tag == tag::kResponse) return !in_response_ && !content_.begun;
  if (tag == tag::kEndResponse) return in_response_;
  return tag == tag::kCall || tag == tag::kCallList;
}

void ReplyParser::Obey(std::string_view tag) {
  if (tag == tag::kCall || tag == tag::kCallList) {
    state_ = State::kCall;
    call_ = {.body = tag.size()};
    return;
  }
  Drop(held_.size());
  state_ = tag == tag::kThink ? State::kReasoning : State::kContent;
  in_response_ = tag == tag::kResponse;
  reasoning_.beside_tag = content_.beside_tag = true;
}

void ReplyParser::TakeCall(ReplyParts& parts) {
  const char byte = held_.back();
  if (syntax_.calls == CallSyntax::kKeyValue) {
    if (held_.ends_with(tag::kValue)) call_.in_value = true;
    if (held_.ends_with(tag::kEndValue)) call_.in_value = false;
    if (call_.in_value) return;
  } else {
    call_.json.Take(byte);
    if (call_.json.in_string()) return;
  }
  if (byte == '>') {
    if (held_.ends_with(tag::kEndCall)) return EndCall(held_.size() - tag::kEndCall.size(), parts);
    for (const std::string_view opening : {tag::kCall, tag::kCallList}) {
      if (!held_.ends_with(opening) || std::ranges::count(tags_, opening) == 0) continue;
      Release(held_.size() - opening.size(), parts);  // That one was never closed.
      return Obey(opening);
    }
  }
  if (syntax_.calls == CallSyntax::kJsonList && byte == ']' && call_.json.depth() <= 0) {
    EndCall(held_.size(), parts);
  }
}

void ReplyParser::EndCall(size_t body_end, ReplyParts& parts) {
  const auto body = std::string_view(held_).substr(call_.body, body_end - call_.body);
  std::vector<ToolCall> calls = ReadCalls(syntax_.calls, body, *types_);
  state_ = State::kContent;
  if (calls.empty()) return Release(held_.size(), parts);
  std::ranges::move(calls, std::back_inserter(parts.calls));
  Drop(held_.size());
  content_.beside_tag = true;
}

void ReplyParser::Release(size_t count, ReplyParts& parts) {
  const bool reasons = state_ == State::kReasoning;
  Passage& passage = reasons ? reasoning_ : content_;
  const size_t given = std::min(resumed_, count);
  if (given > 0) passage = {.begun = true};
  passage.Write(std::string_view(held_).substr(given, count - given),
                reasons ? parts.reasoning : parts.content);
  Drop(count);
}

void ReplyParser::Drop(size_t count) {
  held_.erase(0, count);
  resumed_ -= std::min(resumed_, count);
}

void ReplyParser::Passage::Write(std::string_view text, std::string& out) {
  for (const char byte : text) {
    if (byte == '\n') {
      ++newlines;
      continue;
    }
    if (begun || !beside_tag) out.append(newlines, '\n');
    out += byte;
    *this = {.begun = true};
  }
}

void ReplyParser::Passage::Finish(std::string& out) const {
  if (!beside_tag) out.append(newlines, '\n');
}

}  // namespace waybill
