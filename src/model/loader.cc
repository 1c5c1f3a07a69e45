#include "model/loader.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <optional>
#include <span>
#include <utility>

#include "base/errors.h"
#include "checkpoint/safetensors.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

// The published name of each slot in [first, end) that has no source.
std::vector<std::string_view> AbsentTensors(const WeightTable& table,
                                            std::span<const Source> sources, size_t first,
                                            size_t end) {
  std::vector<std::string_view> names;
  for (const TensorEntry& entry : table.tensors) {
    for (; first < std::min(end, entry.first_slot + entry.slots); ++first) {
      if (sources[first].name.empty()) names.push_back(entry.name);
    }
  }
  return names;
}

void CheckTarget(const fs::path& folder, const WeightTable& table,
                 std::span<const Source> sources) {
  const std::vector<std::string_view> absent = AbsentTensors(table, sources, 0, table.target_slots);
  if (absent.empty()) return;
  throw FileError(fmt::format(
      "{} lacks the tensor {} ({} of {} weights are absent); download it again, or use the "
      "config.json that belongs to these weights",
      folder.string(), absent.front(), absent.size(), table.target_slots));
}

// Quantizing a layer that the checkpoint's maker spared would serve another model.
void CheckNoneSpared(const StoredFormat& format, const WeightTable& table,
                     std::span<const Source> sources) {
  if (!format.codes_of || format.quantizes_floats) return;
  for (size_t slot = 0; slot < table.target_slots; ++slot) {
    const Source& source = sources[slot];
    if (slot == table.head_slot) continue;  // Only its own flag quantizes it.
    if (source.codes || SchemeOf(table.slots[slot]).weight == Element::kBf16) continue;
    throw FileError(fmt::format(
        "{}: {} is not quantized, unlike other layers of its kind, but waybill has one scheme for "
        "routed experts and one for dense layers; use the unquantized checkpoint, with "
        "--quantization",
        source.tensor.file->path().string(), source.name));
  }
}

void CheckDraft(const fs::path& folder, const WeightTable& table, std::span<const Source> sources) {
  constexpr size_t kShown = 12;  // A whole dense layer, but not hundreds of experts.
  const std::vector<std::string_view> absent =
      AbsentTensors(table, sources, table.target_slots, sources.size());
  if (absent.empty()) return;
  throw FileError(fmt::format(
      "{} lacks {} of the {} tensors for multi-token prediction: {}{}; transformers drops them "
      "when it saves a model, so give the original's folder as `model` in --speculative-config, or "
      "use the method ngram",
      folder.string(), absent.size(), sources.size() - table.target_slots,
      fmt::join(std::span(absent).first(std::min(absent.size(), kShown)), ", "),
      absent.size() > kShown ? " and more" : ""));
}

// As `transformers` does: they may mean that config.json leaves out a bias or a layer.
void WarnOfUnused(const WeightTable& table, Checkpoint& checkpoint) {
  DropIgnored(table, checkpoint);
  const StoredTensors& unused = checkpoint.tensors;
  if (unused.empty()) return;
  spdlog::warn("config.json has no place for {} of the checkpoint's tensors, such as {:.200?}",
               unused.size(), unused.begin()->first);
}

// `draft` is the folder of the draft layer's tensors.
std::vector<Source> TakeAll(Checkpoint& target, const fs::path& draft, const WeightTable& table) {
  std::vector<Source> sources(table.slots.size());
  TakeSources(table, 0, table.target_slots, target, sources);
  CheckTarget(target.folder, table, sources);
  if (table.target_slots < sources.size()) {
    std::optional<Checkpoint> apart;
    if (draft != target.folder) apart = Checkpoint::Open(draft);
    TakeSources(table, table.target_slots, sources.size(), apart ? *apart : target, sources);
  }
  WarnOfUnused(table, target);
  return sources;
}

// Logs every few seconds, so a small model logs nothing.
class Progress {
 public:
  explicit Progress(size_t total) : total_(total) {}

  void Add(size_t bytes) {
    done_ += bytes;
    if (Clock::now() - logged_ < std::chrono::seconds(5)) return;
    logged_ = Clock::now();
    spdlog::info("loaded {:.1f} of {:.1f} GB of weights", done_ / 1e9, total_ / 1e9);
  }

 private:
  using Clock = std::chrono::steady_clock;

  size_t total_;
  size_t done_ = 0;
  Clock::time_point logged_ = Clock::now();
};

// Reads only what this rank holds.
void CopyAll(std::span<const Source> sources, std::span<const Slot> slots, Device& device) {
  std::vector<size_t> held;
  size_t total = 0;
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (!slots[slot].held() || sources[slot].name.empty()) continue;
    held.push_back(slot);
    total += sources[slot].bytes();
  }
  if (held.empty()) return;
  // One reader is slower than a good disk.
  constexpr size_t kAhead = 6;
  std::vector<size_t> largest_after(held.size());  // That the same buffer will hold.
  for (size_t turn = held.size() - 1; turn >= kAhead; --turn) {
    largest_after[turn - kAhead] = std::max(largest_after[turn], sources[held[turn]].bytes());
  }
  std::array<SourceBuffer, kAhead> buffers;
  std::array<std::future<Values>, kAhead> reads;
  Progress progress(total);
  for (size_t turn = 0, started = 0; turn < held.size(); ++turn) {
    for (; started < std::min(turn + kAhead, held.size()); ++started) {
      reads[started % kAhead] = std::async(std::launch::async, [&, started] {
        return sources[held[started]].Read(buffers[started % kAhead]);
      });
    }
    const Values values = reads[turn % kAhead].get();
    const Source& source = sources[held[turn]];
    if (!slots[held[turn]].Put(device, values)) source.RefuseNotFinite();
    progress.Add(source.bytes());
    // The embedding and the head come first, and their buffers would otherwise add to the peak of
    // memory.
    if (source.bytes() > 2 * largest_after[turn]) buffers[turn % kAhead] = {};
  }
}

void Fill(std::span<const Source> sources, const WeightTable& table, Device& device,
          std::vector<bool>& filled) {
  for (size_t slot = 0; slot < sources.size(); ++slot) {
    if (!sources[slot].name.empty()) filled[slot] = true;
  }
  CopyAll(sources, table.slots, device);
}

}  // namespace

std::vector<Source> FindSources(const fs::path& folder, const fs::path& draft_folder,
                                const WeightTable& table) {
  Checkpoint target = Checkpoint::Open(folder);
  const fs::path draft = DraftFolderOf(draft_folder.empty() ? folder : draft_folder);
  std::vector<Source> sources = TakeAll(target, draft, table);
  CheckNoneSpared(target.format, table, sources);
  CheckDraft(draft, table, sources);
  return sources;
}

void LoadWeights(const fs::path& folder, const fs::path& draft_folder, const WeightTable& table,
                 Device& device) {
  CopyAll(FindSources(folder, draft_folder, table), table.slots, device);
}

void UpdateWeights(const fs::path& folder, const WeightTable& table, Device& device,
                   std::vector<bool>& filled) {
  Checkpoint checkpoint = Checkpoint::Open(folder);
  Fill(TakeAll(checkpoint, DraftFolderOf(folder), table), table, device, filled);
}

void UpdateWeights(StoredTensors tensors, const WeightTable& table, Device& device,
                   std::vector<bool>& filled) {
  Fill(SourcesOfList(table, std::move(tensors)), table, device, filled);
}

}  // namespace waybill
