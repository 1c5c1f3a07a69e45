#include "engine/recipients.h"

#include <spdlog/spdlog.h>

#include <exception>
#include <utility>

namespace waybill {

void SendUpdate(const UpdateSink& sink, Update&& update) {
  try {
    sink(std::move(update));
  } catch (const std::exception& error) {
    spdlog::error("an update was lost, because its sink threw: {}", error.what());
  }
}

void Recipients::Add(RequestId id, int choices, UpdateSink sink, Clock::time_point submitted) {
  recipients_[id] = {.sink = std::move(sink),
                     .ended = std::vector<bool>(choices),
                     .open_choices = choices,
                     .submitted = submitted};
}

void Recipients::NoteStart(RequestId id, Clock::time_point now) {
  Recipient& recipient = recipients_.at(id);
  recipient.queue_seconds = Seconds(now - recipient.submitted);
}

std::vector<RequestId> Recipients::OpenRequests() const {
  std::vector<RequestId> ids;
  ids.reserve(recipients_.size());
  for (const auto& [id, recipient] : recipients_) ids.push_back(id);
  return ids;
}

void Recipients::Deliver(std::vector<Update>& updates) {
  for (Update& update : updates) {
    const RequestId id = update.request;
    Recipient& recipient = recipients_.at(id);
    if (update.finish) {
      recipient.ended[update.choice] = true;
      --recipient.open_choices;
    }
    update.queue_seconds = recipient.queue_seconds;
    SendUpdate(recipient.sink, std::move(update));
    if (recipient.open_choices == 0) recipients_.erase(id);
  }
  updates.clear();
}

void Recipients::EndAll(const Finish& finish) {
  for (const auto& [id, recipient] : std::exchange(recipients_, {})) {
    for (int choice = 0; choice < std::ssize(recipient.ended); ++choice) {
      if (recipient.ended[choice]) continue;
      SendUpdate(recipient.sink, {.request = id, .choice = choice, .finish = finish});
    }
  }
}

}  // namespace waybill
