#include "model/loader.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <span>

#include "base/errors.h"
#include "checkpoint/safetensors.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

// Where one slot's values are.
struct Source {
  std::string_view name;
  StoredTensor values;
};

void CheckShape(const TensorEntry& entry, const StoredTensor& stored) {
  if (entry.Takes(stored.shape)) return;
  const bool transposed = std::equal(entry.shape.rbegin(), entry.shape.rend(), stored.shape.begin(),
                                     stored.shape.end());
  throw FileError(fmt::format(
      "{}: {} has the shape {:.80}, but config.json implies {}; {}", stored.file->path().string(),
      entry.name, fmt::to_string(stored.shape), entry.shape,
      transposed ? "if this is a -Paddle checkpoint, use the model's -PT one"
                 : "use the config.json that belongs to these weights"));
}

std::vector<float> ReadStart(const StoredTensor& tensor) {
  const StoredTensor start = tensor.Slice(0, std::min<size_t>(tensor.elements(), 1 << 16));
  std::vector<std::byte> bytes(start.bytes());
  start.Read(bytes.data());
  std::vector<float> values(start.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = LoadAsFloat(start.dtype, bytes.data(), i);
  return values;
}

// Some checkpoints hold a tied head twice. In others the head was trained apart and the flag is
// stale, which the first values give away.
void CheckCopy(const Source& first, const Source& copy) {
  if (ReadStart(first.values) == ReadStart(copy.values)) return;
  throw FileError(fmt::format(
      "{}: {} and {} are one weight but differ; remove one or, if they are the head and the "
      "embedding, set tie_word_embeddings to false in config.json",
      copy.values.file->path().string(), copy.name, first.name));
}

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

void CheckTarget(const fs::path& folder, const WeightTable& table, const StoredTensors& stored,
                 std::span<const Source> sources) {
  const std::vector<std::string_view> absent = AbsentTensors(table, sources, 0, table.target_slots);
  if (absent.empty()) return;
  throw FileError(
      fmt::format("{} lacks the tensor {} ({} of {} weights are absent); {}", folder.string(),
                  absent.front(), absent.size(), table.target_slots,
                  stored.contains("ernie.embed_tokens.weight")
                      ? "this is a -Paddle checkpoint: use the model's -PT one"
                      : "download it again, or use the config.json that belongs to these weights"));
}

void CheckDraft(const fs::path& folder, const WeightTable& table, std::span<const Source> sources) {
  constexpr size_t kShown = 12;  // A whole dense layer, but not hundreds of experts.
  const std::vector<std::string_view> absent =
      AbsentTensors(table, sources, table.target_slots, sources.size());
  if (absent.empty()) return;
  throw FileError(fmt::format(
      "{} lacks {} of the {} tensors for multi-token prediction: {}{}; transformers drops them "
      "when "
      "it saves a model, so give the original's folder (for ERNIE, the -PT one) as `model` in "
      "--speculative-config, or use the method ngram",
      folder.string(), absent.size(), sources.size() - table.target_slots,
      fmt::join(std::span(absent).first(std::min(absent.size(), kShown)), ", "),
      absent.size() > kShown ? " and more" : ""));
}

// One for each slot. Takes what it uses out of the checkpoints, which may be one and the same.
std::vector<Source> TakeSources(const WeightTable& table, StoredTensors& target,
                                StoredTensors& draft) {
  std::vector<Source> sources(table.slots.size());
  for (const TensorEntry& entry : table.tensors) {
    const auto found = (entry.first_slot < table.target_slots ? target : draft).extract(entry.name);
    if (!found) continue;
    CheckShape(entry, found.mapped());
    size_t first = 0;
    for (size_t slot = entry.first_slot; slot < entry.first_slot + entry.slots; ++slot) {
      Source source = {entry.name, found.mapped().Slice(first, table.slots[slot].elements())};
      first += table.slots[slot].elements();
      if (sources[slot].name.empty()) {
        sources[slot] = std::move(source);
      } else {
        CheckCopy(sources[slot], source);
      }
    }
  }
  return sources;
}

// As `transformers` does: they may mean that config.json leaves out a bias or a layer.
void WarnOfUnused(const WeightTable& table, StoredTensors& unused) {
  for (const std::string& prefix : table.ignored_prefixes) {
    std::erase_if(unused, [&](const auto& tensor) { return tensor.first.starts_with(prefix); });
  }
  if (unused.empty()) return;
  spdlog::warn("config.json has no place for {} of the checkpoint's tensors, such as {:.200?}",
               unused.size(), unused.begin()->first);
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
  size_t largest = 0;
  size_t total = 0;
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (!slots[slot].held() || sources[slot].name.empty()) continue;
    held.push_back(slot);
    largest = std::max(largest, RoundUp(sources[slot].values.bytes(), sizeof(float)));
    total += sources[slot].values.bytes();
  }
  if (held.empty()) return;
  const auto buffers = std::make_unique_for_overwrite<std::byte[]>(2 * largest);
  const auto start_reading = [&](size_t turn) {
    return std::async(std::launch::async, [&, turn] {
      const StoredTensor& stored = sources[held[turn]].values;
      std::byte* buffer = buffers.get() + turn % 2 * largest;
      stored.Read(buffer);
      return HostValues{stored.dtype, buffer};
    });
  };
  Progress progress(total);
  std::future<HostValues> next = start_reading(0);
  for (size_t turn = 0; turn < held.size(); ++turn) {
    const HostValues values = next.get();
    if (turn + 1 < held.size()) next = start_reading(turn + 1);
    const Source& source = sources[held[turn]];
    if (!slots[held[turn]].Put(device, values)) {
      throw FileError(fmt::format("{}: {} holds a NaN or an infinity; use an intact checkpoint",
                                  source.values.file->path().string(), source.name));
    }
    progress.Add(source.values.bytes());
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

void LoadWeights(const fs::path& folder, const fs::path& draft_folder, const WeightTable& table,
                 Device& device) {
  StoredTensors stored = OpenCheckpoint(folder);
  const bool apart = !draft_folder.empty();
  StoredTensors draft = apart ? OpenCheckpoint(draft_folder) : StoredTensors();
  const std::vector<Source> sources = TakeSources(table, stored, apart ? draft : stored);
  CheckTarget(folder, table, stored, sources);
  CheckDraft(apart ? draft_folder : folder, table, sources);
  WarnOfUnused(table, stored);
  CopyAll(sources, table.slots, device);
}

void UpdateWeights(const fs::path& folder, const WeightTable& table, Device& device,
                   std::vector<bool>& filled) {
  StoredTensors stored = OpenCheckpoint(folder);
  const std::vector<Source> sources = TakeSources(table, stored, stored);
  CheckTarget(folder, table, stored, sources);
  WarnOfUnused(table, stored);
  Fill(sources, table, device, filled);
}

void UpdateWeights(StoredTensors tensors, const WeightTable& table, Device& device,
                   std::vector<bool>& filled) {
  Fill(TakeSources(table, tensors, tensors), table, device, filled);
}

}  // namespace waybill
