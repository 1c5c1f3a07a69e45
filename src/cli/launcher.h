// A process for each rank of this node. None outlives the launcher, or the first that fails by more
// than five seconds.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "parallel/group/group.h"

namespace waybill {

// A rank's end of the launcher. Its thread turns SIGINT and SIGTERM into Group::Stop(), fails the
// group if the launcher falls silent, and ends the process if the group fails and clean-up hangs.
class Lifeline {
 public:
  Lifeline(int rank, std::chrono::duration<double> timeout, int report_to)
      : rank_(rank), timeout_(timeout), report_to_(report_to) {}

  // Until SetReady() there is nothing to save, and a signal or a failure ends the process at once.
  void Watch(std::shared_ptr<Group> group);
  void SetReady();

  [[noreturn]] void Run(const std::function<void(Lifeline&)>& work);

 private:
  [[noreturn]] void RunThread();
  void Fail(const std::string& cause);
  [[noreturn]] void Exit(const std::string& cause) const;

  const int rank_;
  const std::chrono::duration<double> timeout_;
  const int report_to_;
  std::mutex mutex_;
  std::shared_ptr<Group> group_;
  bool ready_ = false;
};

// Forks, so the process must have no other thread and must not have touched a GPU. It blocks
// SIGINT, SIGTERM, SIGCHLD and SIGUSR1 for good, in the ranks too.
class Launcher {
 public:
  // `timeout` is that of GroupOptions.
  explicit Launcher(std::chrono::duration<double> timeout);

  void Start(int rank, const std::function<void(Lifeline&)>& work);

  // Until all have ended. Passes on SIGINT or SIGTERM, and kills the ranks at a second one. Throws
  // Error with the first cause, if any has failed.
  void Wait();

 private:
  struct Child {
    int rank = 0;
    pid_t id = 0;
    std::optional<Instant> stopped_since;
  };

  bool HasEnded(Child& child);
  void NoteFailure(std::string cause);
  void Signal(int signal) const;
  std::string FirstReport() const;

  const std::chrono::duration<double> timeout_;
  Descriptor reports_, report_to_;  // A pipe, for why ranks have failed.
  std::vector<Child> children_;
  std::optional<Instant> kill_at_;  // Set by the first failure.
  std::string cause_;               // Of one that the rank could not report itself.
};

}  // namespace waybill
