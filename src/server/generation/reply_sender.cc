#include "server/generation/reply_sender.h"

#include <utility>

namespace waybill {
namespace {

std::string Frame(const std::string& data) { return "data: " + data + "\n\n"; }

}  // namespace

ReplySender::ReplySender(std::shared_ptr<Responder> responder, std::unique_ptr<ReplyFormat> format,
                         bool stream, size_t choices)
    : responder_(std::move(responder)),
      format_(std::move(format)),
      stream_(stream),
      sent_(choices) {}

void ReplySender::MarkChanged(int choice) {
  if (stream_) changed_.insert(choice);
}

void ReplySender::SendNews(const Results& results, std::function<void()> written) {
  responder_->SendEvents(TakeNews(results), std::move(written));
  begun_ = true;
}

void ReplySender::Finish(const Results& results) {
  if (ended_) return;
  if (stream_) {
    std::string events = TakeNews(results);
    for (const std::string& event : format_->ClosingEvents(results)) events += Frame(event);
    responder_->EndEvents(std::move(events) + Frame("[DONE]"));
  } else {
    responder_->Send({.body = format_->Whole(results)});
  }
  ended_ = true;
}

void ReplySender::Fail(const Failure& failure) {
  if (std::exchange(ended_, true)) return;
  if (begun_) {
    responder_->EndEvents(Frame(failure.ToJson()) + Frame("[DONE]"));
  } else {
    responder_->Send(failure.ToResponse());
  }
}

std::string ReplySender::TakeNews(const Results& results) {
  std::string events;
  for (const int index : std::exchange(changed_, {})) {
    const ChoiceResult& choice = results.choices[index];
    const Sent sent = std::exchange(sent_[index], {true, choice.tokens.size(), choice.text.size()});
    events +=
        Frame(format_->Event(results, {.index = index,
                                       .first = !sent.anything,
                                       .tokens = std::span(choice.tokens).subspan(sent.tokens),
                                       .text = std::string_view(choice.text).substr(sent.bytes)}));
  }
  return events;
}

}  // namespace waybill
