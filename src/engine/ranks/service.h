#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "parallel/group/group.h"

namespace waybill {

struct Order;

// A rank's end of the front: it carries out orders, and reports from a thread of its own, so that
// the step thread encodes nothing.
class RankService {
 public:
  RankService(Engine& engine, Group& group);
  ~RankService();

  // Or until the group fails.
  void WaitUntilDismissed();

 private:
  // Shared with the sinks, which may outlive the service.
  struct Outbox {
    void Put(Update update);

    std::mutex mutex;
    std::condition_variable wake;
    std::vector<Update> updates;
    bool closed = false;
  };
  struct OpenRequest {
    RequestId local_id = 0;
    int open_choices = 0;
  };

  void Obey(Order order);
  void Submit(RequestId id, Request request);
  void Close();
  void RunThread();
  void Forget(const std::vector<Update>& updates);

  Engine& engine_;
  Group& group_;
  const std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  std::mutex requests_mutex_;
  std::unordered_map<RequestId, OpenRequest> requests_;  // By the front's ids.
  std::thread thread_;
  Group::Subscription orders_, failure_;
};

}  // namespace waybill
