// A Python process that does what only a Python package can. python/waybill/sidecar/channel.py is
// the other end, and describes the frames.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

namespace waybill {

// The interpreter is $WAYBILL_PYTHON, or else python3 on the PATH. It finds the `waybill` package
// in share/waybill/python beside the program's bin/, or else among its own packages. The two ends
// share a socket pair, which has no name that another process could open. The sidecar writes to
// our standard error, does not hear the terminal's signals, and ends when we do.
//
// Not thread-safe, except for alive() and Kill().
class Sidecar {
 public:
  // Told, on a thread of the sidecar's own, of an end that this class did not bring about.
  using OnDeath = std::function<void(const std::string& how)>;

  // Runs `module` as `python -m` would. Throws ConfigError if there is no interpreter.
  explicit Sidecar(std::string module, OnDeath on_death = {});
  // Gives the process a few seconds to clean up.
  ~Sidecar();
  Sidecar(const Sidecar&) = delete;
  Sidecar& operator=(const Sidecar&) = delete;

  // Sends a JSON object and the concatenation of `payload`, and returns the reply's object. Throws
  // Error if the handler raised, and then the sidecar lives on; or if the process ended or took
  // over `timeout`, and then it is no longer alive().
  nlohmann::json Call(const nlohmann::json& request, std::span<const std::string_view> payload,
                      std::chrono::milliseconds timeout);
  // Also gives the reply's bytes.
  nlohmann::json Call(const nlohmann::json& request, std::span<const std::string_view> payload,
                      std::chrono::milliseconds timeout, std::string& reply_payload);

  bool alive() const;
  // Returns once the process has ended. A call in progress throws.
  void Kill();

 private:
  using Deadline = std::chrono::steady_clock::time_point;

  void Send(std::string_view bytes, Deadline deadline);
  void Receive(std::span<char> bytes, Deadline deadline);
  void AwaitSocket(short event, Deadline deadline);
  [[noreturn]] void FailAsEnded();

  const std::string module_;
  int socket_ = -1;
  pid_t process_ = 0;  // Reaped only by the destructor, so the id is never another process's.
  std::atomic<bool> end_expected_ = false;
  std::shared_future<std::string> ending_;  // How the process ended.
};

}  // namespace waybill
