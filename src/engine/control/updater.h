#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/memory_file.h"
#include "engine/commands.h"
#include "engine/loaded_model.h"
#include "model/weight_update.h"
#include "parallel/group/group.h"

namespace waybill::control {

// The life of weight updates on one rank. Every rank makes the same calls, from the constructor on,
// and has the same state after each. What cannot be done throws RequestError on all.
class Updater {
 public:
  // The references must outlive it.
  Updater(LoadedModel& model, Group& group, bool may_stage);

  // From Begin() to Commit() or Cancel(), whether or not the update has failed.
  bool open() const { return update_ || failure_; }
  bool failed() const { return failure_.has_value(); }
  bool torn() const { return torn_; }
  // Whether the weights are one whole version, and so may run.
  bool whole() const { return !torn_ && !(update_ && update_->in_place()); }
  const Weights& weights() const { return weights_; }

  void Begin();
  // If `put` is refused, so is the rest of the update.
  void Put(const std::function<void(WeightUpdate&)>& put);
  void Put(const Upload& upload);
  // Of the open update if there is one, and else of the weights in use.
  void SetVersion(std::string version);
  // Closes the update, also if it throws.
  Committed Commit();
  void Cancel();
  // Frees the open update's memory, if any. The rest of it is refused with `cause`.
  void Fail(const std::string& cause);

  // Those that the open update lacks, leaving out what trainers freeze or keep in buffers: a draft
  // layer, a vision tower and all vectors. Requires that it has not failed.
  std::vector<std::string> MatricesNotSent() const;

 private:
  void CheckOpen() const;
  std::unique_ptr<Arena> TryToAllocateStaging() const;
  void CheckComplete() const;
  uint64_t Checksum() const;

  LoadedModel& model_;
  Group& group_;
  const bool may_stage_;
  Weights weights_;
  int64_t commits_ = 0;

  std::optional<WeightUpdate> update_;
  std::optional<std::string> version_;
  std::optional<MemoryFile> upload_;
  std::optional<std::string> failure_;

  std::vector<bool> torn_slots_;  // Written on this rank by updates that were never committed.
  bool torn_ = false;             // On any rank.
};

}  // namespace waybill::control
