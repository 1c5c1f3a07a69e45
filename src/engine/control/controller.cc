#include "engine/control/controller.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <utility>

#include "base/wire.h"
#include "engine/control/together.h"

namespace waybill::control {
namespace {

struct Verdict {
  std::string refusal;
  Outcome outcome;
};

constexpr std::chrono::milliseconds kTimeToNoticeStop(50);
constexpr const char* kWeightsReleased =
    "the weights' memory is released; restore it before an update";

std::string TorchDevice(const EngineInfo& info) {
  if (!info.on_gpu) return "cpu";
  return fmt::format("cuda:{}", info.rank % info.options.parallel.local_ranks);
}

}  // namespace

Controller::Controller(const EngineInfo& info, LoadedModel& model, Scheduler& scheduler, Pace& pace,
                       std::vector<Update>& updates)
    : model_(model),
      scheduler_(scheduler),
      pace_(pace),
      updates_(updates),
      updater_(model, pace.group(), info.options.weight_staging != WeightStaging::kOff),
      sidecar_(pace.group().rank(), pace.group().ranks(), TorchDevice(info)),
      published_{.weights = updater_.weights()} {
  // The step thread may be waiting for a trainer that will never send.
  for (const Topic ending : {Topic::kFailed, Topic::kStopping}) {
    subscriptions_.push_back(
        pace.group().Subscribe(ending, [this](int, const std::string&) { sidecar_.Close(); }));
  }
}

Outcome Controller::Give(const Command& command, const std::stop_token& shutdown) {
  auto future = pace_.commands().Broadcast(wire::Encode(command));
  while (future.wait_for(kTimeToNoticeStop) != std::future_status::ready) {
    if (!shutdown.stop_requested()) continue;
    sidecar_.Close();
    throw EngineFailedError("the engine is shutting down");
  }
  std::vector<std::string> answers;
  try {
    answers = future.get();
  } catch (const Error& error) {
    throw EngineFailedError(error.what());
  }
  Verdict verdict;
  for (const std::string& answer : answers) {
    verdict = wire::Decode<Verdict>(answer);
    if (!verdict.refusal.empty()) Refuse(verdict.refusal);
  }
  return std::move(verdict.outcome);
}

State Controller::state() const {
  const std::lock_guard lock(mutex_);
  return published_;
}

bool Controller::halted() const {
  return (pause_ && *pause_ != Pause::Mode::kWait) || released_.weights || released_.cache ||
         !updater_.whole();
}

void Controller::Apply(RankCommand given) {
  const auto command = wire::Decode<Command>(std::exchange(given.text, {}));
  current_ = std::move(given);
  std::string refusal;
  try {
    std::visit([this](const auto& each) { Do(each); }, command);
  } catch (const RequestError& error) {
    refusal = error.what();
    spdlog::warn("a control call was refused: {:?}", refusal);
  }
  if (updater_.torn()) Do(AbortAll());
  if (!std::holds_alternative<Connect>(command)) {
    answers_.push_back({current_, wire::Encode(Verdict{refusal, std::exchange(outcome_, {})}),
                        std::holds_alternative<Pause>(command)});
  }
  const std::lock_guard lock(mutex_);
  published_ = {pause_.has_value(), released_, updater_.weights(), updater_.torn()};
}

void Controller::SendAnswers() {
  std::erase_if(answers_, [this](const Answer& answer) {
    if (answer.awaits_rest && pause_ && !halted() && !scheduler_.Idle()) return false;
    pace_.commands().Answer(answer.to, answer.text);
    return true;
  });
}

void Controller::Do(const AbortAll& /*command*/) {
  scheduler_.InterruptAll({.reason = FinishReason::kAbort}, updates_);
}

void Controller::Do(const Pause& command) {
  // A pause that has stopped the steps has promised that none will run.
  if (!pause_ || command.mode != Pause::Mode::kWait) pause_ = command.mode;
  scheduler_.HoldAdmission(true);
  if (command.mode == Pause::Mode::kAbort) Do(AbortAll());
  if (command.mode == Pause::Mode::kRetract) scheduler_.Retract();
}

void Controller::Do(const Resume& /*command*/) {
  pause_.reset();
  SettleImplicitUpdate();
}

void Controller::Do(const Flush& command) {
  const bool busy = !suspended() && !scheduler_.Idle();
  if (command.refuse_if_busy && OnAnyRank(pace_.group(), busy)) {
    Refuse("the cache was not flushed, because requests are running; abort them, or pause");
  }
  scheduler_.FlushCache();
}

void Controller::Do(const Release& command) {
  if (command.memory.weights) {
    released_.weights = true;
    SettleImplicitUpdate();
    updater_.Fail(kWeightsReleased);
  }
  if (command.memory.cache) {
    released_.cache = true;
    scheduler_.Retract();
    scheduler_.FlushCache();
  }
  Together(pace_.group(), [&] { model_.Release(command.memory); });
}

void Controller::Do(const Restore& command) {
  // The update's second copy of the weights may lie in the memory that the cache needs back.
  if (command.memory.cache && released_.cache) SettleImplicitUpdate();
  Together(pace_.group(), [&] { model_.Restore(command.memory); });
  released_.weights &= !command.memory.weights;
  released_.cache &= !command.memory.cache;
}

void Controller::Do(const Begin& /*command*/) {
  if (released_.weights) Refuse(kWeightsReleased);
  implicit_update_ = false;
  updater_.Begin();
}

void Controller::Do(const Put& command) {
  updater_.Put([&](WeightUpdate& update) { update.Put(command.batch); });
}

void Controller::Do(const Upload& command) { updater_.Put(command); }

void Controller::Do(const Commit& command) {
  implicit_update_ = false;
  if (command.version && updater_.open()) updater_.SetVersion(*command.version);
  outcome_ = updater_.Commit();
  const auto& [weights, not_sent] = *outcome_;
  scheduler_.SetWeightVersion(weights.version, updates_);
  scheduler_.NoteNewWeights();
  spdlog::info("the weights are now version {:?}, with the checksum {}; {} tensors were not sent",
               weights.version, weights.ChecksumText(), not_sent.size());
}

void Controller::Do(const Cancel& /*command*/) {
  implicit_update_ = false;
  updater_.Cancel();
}

void Controller::Do(const Load& command) {
  Do(Begin());
  try {
    updater_.Put([&](WeightUpdate& update) { update.PutCheckpoint(command.folder); });
  } catch (const RequestError&) {
    Do(Cancel());
    throw;
  }
  Do(Commit{command.version});
}

void Controller::Do(const Connect& command) {
  sidecar_.Connect(command.sidecar, [this, to = current_](std::string failure) {
    pace_.commands().Answer(to, wire::Encode(Verdict{.refusal = std::move(failure)}));
  });
}

void Controller::Do(const Receive& command) {
  if (!released_.weights && (command.whole || !updater_.open())) {
    Do(Begin());
    implicit_update_ = true;
  }
  const bool ends_update = implicit_update_ && (command.whole || !suspended());
  try {
    ReceiveBatches(command);
  } catch (const RequestError&) {
    if (ends_update) Do(Cancel());
    throw;
  }
  if (command.version) updater_.SetVersion(*command.version);
  if (ends_update) Do(Commit());
}

void Controller::ReceiveBatches(const Receive& command) {
  if (released_.weights || updater_.failed()) {
    // The sender waits in its broadcasts until they are received.
    Together(pace_.group(), [&] { sidecar_.Receive(command.sidecar, [](const TensorBatch&) {}); });
    if (released_.weights) Refuse(kWeightsReleased);
  }
  updater_.Put([&](WeightUpdate& update) {
    sidecar_.Receive(command.sidecar, [&](const TensorBatch& batch) { update.Put(batch); });
  });
}

void Controller::Do(const SetVersion& command) {
  updater_.SetVersion(command.version);
  scheduler_.SetWeightVersion(updater_.weights().version, updates_);
}

// Its sender has been told of a failure already, and must be able to resume all the same.
void Controller::SettleImplicitUpdate() {
  if (!implicit_update_) return;
  if (updater_.failed()) return Do(Cancel());
  // A trainer that froze some looks the same as one that died.
  if (const std::vector<std::string> lacking = updater_.MatricesNotSent(); !lacking.empty()) {
    spdlog::warn(
        "an update without {} matrices, such as {}, goes live; if its sender died, send it again",
        lacking.size(), lacking.front());
  }
  Do(Commit());
}

}  // namespace waybill::control
