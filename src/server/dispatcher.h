#pragma once

#include <atomic>
#include <string>
#include <utility>

#include "server/http/message.h"
#include "server/routes.h"
#include "server/worker_pool.h"

namespace waybill {

// Finds each request's route, checks its key, and runs it off the I/O thread. Until Open() or
// Close(), requests wait.
class Dispatcher {
 public:
  explicit Dispatcher(std::string api_key) : api_key_(std::move(api_key)) {}

  // For a listener that must not outlive this.
  HttpService Service(bool monitoring_only);

  // `backend` must outlive the listeners.
  void Open(Backend& backend);
  // From now on every request gets a 503. Returns once none is being read.
  void Close();

 private:
  void Dispatch(Call call, bool monitoring_only);
  bool HasKey(const HttpRequest& request) const;
  void Run(const Route& route, const Call& call);

  const std::string api_key_;
  std::atomic<Backend*> backend_ = nullptr;
  std::atomic<bool> closed_ = false;
  WorkerPool workers_;  // Last, so that they end before what they use.
};

}  // namespace waybill
