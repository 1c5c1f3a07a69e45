#include "engine/engine.h"

#include <algorithm>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <utility>

namespace waybill {
namespace {

// Shared with the sink, which may outlive the wait by a moment.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable wake;
  std::vector<Update> updates;
  int64_t open_choices = 0;
};

void Merge(Update&& update, Completion& completion) {
  std::ranges::move(update.tokens, std::back_inserter(completion.tokens));
  update.tokens = std::move(completion.tokens);
  if (update.prompt_scores.empty()) update.prompt_scores = std::move(completion.prompt_scores);
  completion = std::move(update);
}

}  // namespace

RequestId Engine::Submit(Request request, UpdateSink sink) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return SubmitAll(std::move(requests), std::move(sink)).front();
}

std::vector<std::vector<Completion>> Complete(Engine& engine, std::vector<Request> requests) {
  const auto mailbox = std::make_shared<Mailbox>();
  for (const Request& request : requests) mailbox->open_choices += request.n;
  const std::vector<RequestId> ids =
      engine.SubmitAll(std::move(requests), [mailbox](Update update) {
        const std::lock_guard lock(mailbox->mutex);
        if (update.finish && --mailbox->open_choices == 0) mailbox->wake.notify_one();
        mailbox->updates.push_back(std::move(update));
      });

  std::unique_lock lock(mailbox->mutex);
  mailbox->wake.wait(lock, [&] { return mailbox->open_choices == 0; });
  std::vector<std::vector<Completion>> completions(ids.size());
  for (Update& update : mailbox->updates) {
    std::vector<Completion>& choices = completions[update.request - ids.front()];
    const size_t choice = update.choice;
    if (choice >= choices.size()) choices.resize(choice + 1);
    Merge(std::move(update), choices[choice]);
  }
  return completions;
}

}  // namespace waybill
