#pragma once

#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/commands.h"
#include "engine/control/updater.h"
#include "engine/control/weight_sidecar.h"
#include "engine/engine.h"
#include "parallel/group/pace.h"
#include "scheduler/scheduler.h"

namespace waybill::control {

// Carries out commands on one rank, and says when its steps may run. For the step thread, except
// where noted.
class Controller {
 public:
  // All ranks make theirs together. What commands cause for requests is added to `updates`. The
  // references must outlive it.
  Controller(const EngineInfo& info, LoadedModel& model, Scheduler& scheduler, Pace& pace,
             std::vector<Update>& updates);

  // These two are thread-safe.
  Outcome Give(const Command& command, const std::stop_token& shutdown);  // As Engine::Control().
  State state() const;

  // The same on every rank.
  bool halted() const;
  bool holds_admission() const { return pause_.has_value(); }

  // Throws only if the engine has failed.
  void Apply(RankCommand given);
  // Once the updates are delivered. A pause that waits for requests is answered in a later call.
  void SendAnswers();

 private:
  struct Answer {
    RankCommand to;
    std::string text;
    bool awaits_rest = false;
  };

  void Do(const AbortAll& command);
  void Do(const Pause& command);
  void Do(const Resume& command);
  void Do(const Flush& command);
  void Do(const Release& command);
  void Do(const Restore& command);
  void Do(const Begin& command);
  void Do(const Put& command);
  void Do(const Upload& command);
  void Do(const Commit& command);
  void Do(const Cancel& command);
  void Do(const Load& command);
  void Do(const Connect& command);
  void Do(const Receive& command);
  void Do(const SetVersion& command);

  bool suspended() const { return pause_ || released_.weights || released_.cache; }
  void ReceiveBatches(const Receive& command);
  // Ends an update that nobody began and so nobody will commit.
  void SettleImplicitUpdate();

  LoadedModel& model_;
  Scheduler& scheduler_;
  Pace& pace_;
  std::vector<Update>& updates_;
  Updater updater_;
  WeightSidecar sidecar_;

  std::optional<Pause::Mode> pause_;
  Memory released_;
  bool implicit_update_ = false;
  RankCommand current_;  // Without its text.
  Outcome outcome_;      // Of that command.
  std::vector<Answer> answers_;

  mutable std::mutex mutex_;
  State published_;

  std::vector<Group::Subscription> subscriptions_;
};

}  // namespace waybill::control
