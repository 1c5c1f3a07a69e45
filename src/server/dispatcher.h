#pragma once

#include <atomic>
#include <optional>

#include "server/access.h"
#include "server/http/message.h"
#include "server/routes.h"
#include "server/worker_pool.h"

namespace waybill {

// Finds each request's route, checks its access, and runs it off the I/O thread. Until Open() or
// Close(), requests wait.
class Dispatcher {
 public:
  // Throws as Access does.
  explicit Dispatcher(const ServerOptions& options) : access_(options) {}

  // For a listener that must not outlive this.
  HttpService Service(bool monitoring_only);

  // `backend` must outlive the listeners.
  void Open(Backend& backend);
  // From now on every request gets a 503. Returns once none is being read.
  void Close();

 private:
  void Dispatch(Call call, bool monitoring_only);
  std::optional<Failure> CheckAccess(const HttpRequest& request, RouteKind kind) const;
  void Run(const Route& route, const Call& call);

  const Access access_;
  std::atomic<Backend*> backend_ = nullptr;
  std::atomic<bool> closed_ = false;
  WorkerPool workers_, control_workers_;  // Last, so that they end before what they use.
};

}  // namespace waybill
