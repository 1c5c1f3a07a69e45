#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "server/failure.h"
#include "server/generation/job.h"
#include "server/http/message.h"

namespace waybill {

// Sends one job's results, whole or as a stream, and knows how much of them the client has. Calls
// come one at a time. After Finish() or Fail(), neither they nor any other has an effect.
class ReplySender {
 public:
  ReplySender(std::shared_ptr<Responder> responder, std::unique_ptr<ReplyFormat> format,
              bool stream, size_t choices);

  void MarkChanged(int choice);
  // Whether a stream has something to tell.
  bool has_news() const { return !ended_ && !changed_.empty(); }
  // One event for each changed choice, however many tokens it has gained. Requires has_news().
  void SendNews(const Results& results, std::function<void()> written);

  void Finish(const Results& results);
  // An error status if nothing has been sent yet, else an error event.
  void Fail(const Failure& failure);
  bool ended() const { return ended_; }

 private:
  struct Sent {
    bool anything = false;
    size_t tokens = 0;
    size_t bytes = 0;
  };

  std::string TakeNews(const Results& results);

  std::shared_ptr<Responder> responder_;
  std::unique_ptr<ReplyFormat> format_;
  bool stream_;
  bool begun_ = false;
  bool ended_ = false;
  std::vector<Sent> sent_;
  std::set<int> changed_;
};

}  // namespace waybill
