#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/sidecar.h"
#include "engine/commands.h"

namespace waybill::control {

// A rank's Python process for the transports that need torch, started at its first use. It is
// python/waybill/sidecar/weights.py. One thread at a time may use it, but any may close it.
class WeightSidecar {
 public:
  // `device` is in torch's words.
  WeightSidecar(int rank, int ranks, std::string device)
      : rank_(rank), ranks_(ranks), device_(std::move(device)) {}
  ~WeightSidecar() { Close(); }

  // Returns at once. `done` is given the cause of a failure, or nothing, perhaps on another thread.
  void Connect(SidecarCall call, std::function<void(std::string)> done);

  // Gives `take` each batch that the call brings. If that throws, the other batches are dropped
  // before the exception goes on, so that the sender never hangs. Throws RequestError.
  void Receive(const SidecarCall& call, const std::function<void(const TensorBatch&)>& take);

  // Fails all later calls, and one in progress by killing the process.
  void Close();

 private:
  struct Reply {
    std::string batch;  // Empty if there is none.
    std::string payload;
  };

  Sidecar& StartCall();
  Reply Call(const SidecarCall& call);

  const int rank_, ranks_;
  const std::string device_;
  std::mutex mutex_;  // Guards the next two.
  std::unique_ptr<Sidecar> process_;
  bool closed_ = false;
  std::atomic<bool> calling_ = false, connecting_ = false;
  std::jthread connection_;
};

}  // namespace waybill::control
