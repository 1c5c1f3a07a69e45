#include "engine/control/updater.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/hash.h"
#include "base/wire.h"
#include "engine/control/together.h"

namespace waybill::control {
namespace {

// Above the largest tensor of any model served, in fp32.
constexpr uint64_t kMaxUploadBytes = uint64_t{32} << 30;

// After a version that is no number, it is the count of updates.
std::string NextVersion(const std::string& last, int64_t commits) {
  const char* const end = last.data() + last.size();
  uint32_t number = 0;
  const auto [stop, error] = std::from_chars(last.data(), end, number);
  return std::to_string(error == std::errc() && stop == end ? int64_t{number} + 1 : commits);
}

}  // namespace

std::string Weights::ChecksumText() const { return fmt::format("{:016x}", checksum); }

Updater::Updater(LoadedModel& model, Group& group, bool may_stage)
    : model_(model),
      group_(group),
      may_stage_(may_stage),
      weights_{.checksum = Checksum()},
      torn_slots_(model.decoder().table().slots.size()) {}

// Replicas have the checksum of one.
uint64_t Updater::Checksum() const {
  const Arena& arena = model_.decoder().arena();
  const uint64_t own = model_.device().Checksum({arena.data(), arena.size()});
  const std::vector<std::string> all = group_.Gather(wire::Encode(own));
  if (std::ranges::count(all, all[0]) == group_.ranks()) return own;
  uint64_t sum = 0;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    sum += DeriveKey(wire::Decode<uint64_t>(all[rank]), rank);
  }
  return sum;
}

std::unique_ptr<Arena> Updater::TryToAllocateStaging() const {
  const size_t bytes = model_.decoder().arena().size();
  if (!may_stage_ || bytes > model_.device().memory().free) return nullptr;
  try {
    return model_.device().Allocate(ArenaTag::kWeights, bytes);
  } catch (const ConfigError&) {
    return nullptr;
  }
}

void Updater::Begin() {
  Cancel();
  std::unique_ptr<Arena> staging = TryToAllocateStaging();
  if (OnAnyRank(group_, !staging)) staging.reset();
  if (!staging && may_stage_) {
    spdlog::warn(
        "a second copy of the weights does not fit, so this update writes in place; "
        "--weight-staging reserve makes the cache leave room for one");
  }
  update_.emplace(model_.decoder(), model_.device(), std::move(staging));
}

void Updater::CheckOpen() const {
  if (failure_) Refuse("this update has failed, so begin another: " + *failure_);
  if (!update_) Refuse("no weight update is open; begin one first");
}

void Updater::Put(const std::function<void(WeightUpdate&)>& put) {
  CheckOpen();
  try {
    Together(group_, [&] { put(*update_); });
  } catch (const RequestError& error) {
    Fail(error.what());
    throw;
  }
}

void Updater::Put(const Upload& upload) {
  Put([&](WeightUpdate& update) {
    if (!upload_) upload_.emplace();
    if (upload_->size() + upload.bytes.size() > kMaxUploadBytes) {
      Refuse(fmt::format("an upload may have {} bytes; split the tensors", kMaxUploadBytes));
    }
    upload_->Append(upload.bytes);
    if (upload.more) return;
    const auto file = upload_->Open("the upload");
    upload_.reset();
    update.Put(OpenSafetensors(file));
  });
}

void Updater::SetVersion(std::string version) {
  if (open()) {
    version_ = std::move(version);
  } else {
    weights_.version = std::move(version);
  }
}

std::vector<std::string> Updater::MatricesNotSent() const {
  const WeightTable& table = model_.decoder().table();
  std::vector<bool> lacking(table.slots.size());
  for (size_t slot = 0; slot < table.text_slots; ++slot) {
    const bool is_matrix = std::holds_alternative<MatrixPart>(table.slots[slot].place);
    lacking[slot] = is_matrix && !update_->filled()[slot];
  }
  return TensorNames(table, lacking);
}

void Updater::CheckComplete() const {
  if (upload_) Refuse("the last upload said that more would follow; send the update again");
  std::vector<bool> left = torn_slots_;
  for (size_t slot = 0; slot < left.size(); ++slot) {
    if (update_->filled()[slot]) left[slot] = false;
  }
  const std::vector<std::string> names = TensorNames(model_.decoder().table(), left);
  if (names.empty()) return;
  Refuse(
      fmt::format("this update lacks {} of the tensors that a failed one overwrote, such as {}; "
                  "send those too",
                  names.size(), names.front()));
}

Committed Updater::Commit() {
  try {
    Put([this](WeightUpdate&) { CheckComplete(); });
  } catch (const RequestError&) {
    Cancel();
    throw;
  }
  update_->Commit();
  model_.ForgetImages();
  std::vector<bool> not_sent = update_->filled();
  not_sent.flip();
  update_.reset();
  torn_slots_.assign(torn_slots_.size(), false);
  torn_ = false;
  weights_ = {std::exchange(version_, {}).value_or(NextVersion(weights_.version, ++commits_)),
              Checksum()};
  return {weights_, TensorNames(model_.decoder().table(), not_sent)};
}

void Updater::Fail(const std::string& cause) {
  if (!update_) return;
  if (update_->in_place()) {
    for (size_t slot = 0; slot < torn_slots_.size(); ++slot) {
      if (update_->filled()[slot]) torn_slots_[slot] = true;
    }
    torn_ = OnAnyRank(group_, std::ranges::count(torn_slots_, true) > 0);
  }
  update_.reset();
  upload_.reset();
  failure_ = cause;
}

void Updater::Cancel() {
  Fail("");
  failure_.reset();
  version_.reset();
}

}  // namespace waybill::control
