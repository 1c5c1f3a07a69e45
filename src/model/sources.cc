#include "model/sources.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "model/formats/readers.h"
#include "quant/describe.h"

namespace waybill {
namespace {

// Paddle's checkpoints may call the model "ernie".
std::vector<std::string> Spellings(const std::string& name) {
  constexpr std::string_view kModel = "model.";
  if (!name.starts_with(kModel)) return {name};
  return {name, "ernie." + name.substr(kModel.size())};
}

// Paddle's projections, which hold the outputs of several one after another.
void AddFused(std::span<const TensorEntry> singles, std::string_view name,
              std::initializer_list<std::string_view> parts, std::vector<TensorEntry>& entries) {
  for (size_t slot = 0; slot + parts.size() <= singles.size(); ++slot) {
    const auto is_part = [](std::string_view part, const TensorEntry& entry) {
      return entry.name.ends_with(part);
    };
    const std::span run = singles.subspan(slot, parts.size());
    if (!std::ranges::equal(parts, run, is_part)) continue;
    TensorEntry& fused = entries.emplace_back(run.front());
    fused.name.resize(fused.name.size() - parts.begin()->size());
    fused.name += name;
    fused.slots = run.size();
    for (const TensorEntry& later : run.subspan(1)) fused.shape[0] += later.shape[0];
  }
}

// Every name under which a checkpoint may hold the slots in [first, end).
std::vector<TensorEntry> AllEntries(const WeightTable& table, size_t first, size_t end) {
  std::vector<TensorEntry> entries = table.tensors;
  const std::vector<TensorEntry> singles = SingleEntries(table);
  entries.insert(entries.end(), singles.begin(), singles.end());
  AddFused(singles, ".qkv_proj.weight", {".q_proj.weight", ".k_proj.weight", ".v_proj.weight"},
           entries);
  AddFused(singles, ".up_gate_proj.weight", {".gate_proj.weight", ".up_proj.weight"}, entries);
  std::erase_if(entries, [&](const TensorEntry& entry) {
    return entry.first_slot < first || entry.first_slot >= end;
  });
  return entries;
}

// Whether Paddle's layout transposes it, and the others do not.
bool IsLinear(const TensorEntry& entry) {
  return entry.shape.size() == 2 && !entry.transposed && !entry.name.ends_with("_bias") &&
         !entry.name.ends_with("embed_tokens.weight");
}

std::vector<int64_t> Reversed(const std::vector<int64_t>& shape) {
  return {shape.rbegin(), shape.rend()};
}

// A square matrix tells nothing, so the others decide for all.
bool IsTransposed(const Checkpoint& checkpoint, std::span<const TensorEntry> entries) {
  if (checkpoint.format.transposed) return *checkpoint.format.transposed;
  int votes = 0;
  for (const TensorEntry& entry : entries) {
    for (const std::string& name : Spellings(entry.name)) {
      const auto found = checkpoint.tensors.find(name);
      if (found == checkpoint.tensors.end() || !IsLinear(entry)) continue;
      votes += found->second.shape == Reversed(entry.shape) ? 1 : 0;
      votes -= found->second.shape == entry.shape ? 1 : 0;
    }
  }
  return votes > 0;
}

[[noreturn]] void Refuse(const Source& source, std::string_view why) {
  throw FileError(fmt::format("{}: {} {}", source.tensor.file->path().string(), source.name, why));
}

std::vector<float> ReadStart(Source source) {
  const size_t row_size = source.tensor.elements() / source.rows.all;
  source.rows.count = std::min(source.rows.count, CeilDiv<size_t>(1 << 16, row_size));
  SourceBuffer buffer;
  const auto read = std::get<HostValues>(source.Read(buffer));
  std::vector<float> values(source.rows.count * row_size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = LoadAsFloat(read.dtype, read.data, i);
  return values;
}

// Some checkpoints hold a tied head twice. In others the head was trained apart and the flag is
// stale, which the first values give away.
void CheckCopy(const Source& first, const Source& copy) {
  if (!first.codes && !copy.codes && ReadStart(first) == ReadStart(copy)) return;
  Refuse(copy, fmt::format("and {} are one weight but differ; remove one or, if they are the head "
                           "and the embedding, set tie_word_embeddings to false in config.json",
                           first.name));
}

// The span of scales matters only where a back end counts on blocks.
void CheckScheme(const Source& source, const CodeFormat& format, const Scheme& served) {
  const Scheme& stored = format.scheme;
  const bool blocks = served.weight_span == Span::kBlock;
  if (stored.weight != served.weight || stored.rotation != served.rotation ||
      (blocks && format.scale_outputs == 1)) {
    Refuse(source, fmt::format("was quantized for {}, but that layer is served as {}; use "
                               "unquantized weights, or ones that are all in that scheme",
                               Describe(stored), Describe(served)));
  }
  if (blocks && source.rows.first % kGroupSize != 0) {
    Refuse(source,
           "has blocks of scales that span two projections; use the unquantized checkpoint, with "
           "--quantization");
  }
}

struct NamedScheme {
  std::string tensor;
  Scheme scheme;
};

// Layers of one kind are served alike. They are compared with each other, not with the served
// scheme, because an update's codes suit any type of activations.
void CheckActivations(const Source& source, const Scheme& scheme,
                      std::optional<NamedScheme>& first) {
  if (!first) first = {source.name, scheme};
  if (scheme.activation == first->scheme.activation &&
      scheme.activation_span == first->scheme.activation_span) {
    return;
  }
  Refuse(source,
         fmt::format("is for {}, but {} for {}; waybill has one scheme for the routed experts "
                     "and one for all other layers, so give both the same input_activations "
                     "in config.json's quantization_config",
                     Describe(scheme), first->tensor, Describe(first->scheme)));
}

class SourceTaker {
 public:
  SourceTaker(const WeightTable& table, Checkpoint& checkpoint, bool transposed,
              std::span<Source> sources)
      : table_(table), checkpoint_(checkpoint), transposed_(transposed), sources_(sources) {}

  void Take(const TensorEntry& entry) {
    std::optional<CodeFormat> format;
    if (checkpoint_.format.codes_of && entry.shape.size() == 2) {
      format = checkpoint_.format.codes_of(ModuleOf(entry));
    }
    for (const std::string& module : Spellings(ModuleOf(entry))) {
      if (format) TakeCodes(entry, module, *format);
    }
    for (const std::string& name : Spellings(entry.name)) TakeFloats(entry, name);
  }

 private:
  void TakeCodes(const TensorEntry& entry, const std::string& module, const CodeFormat& format) {
    const auto found = checkpoint_.tensors.find(fmt::format("{}.{}", module, format.codes));
    if (found == checkpoint_.tensors.end() || found->second.dtype()) return;
    Source whole = {found->first, found->second};
    whole.codes = std::make_shared<StoredCodes>(module, format, entry.shape[0], entry.shape[1],
                                                checkpoint_.tensors);
    Share(entry, whole);
    for (size_t slot = entry.first_slot; slot < entry.first_slot + entry.slots; ++slot) {
      CheckScheme(sources_[slot], format, SchemeOf(table_.slots[slot]));
    }
    CheckActivations(whole, format.scheme, first_codes_[formats::IsRoutedExpert(module) ? 1 : 0]);
  }

  void TakeFloats(const TensorEntry& entry, const std::string& name) {
    const auto found = checkpoint_.tensors.extract(name);
    if (!found) return;
    const bool transposed = transposed_ && IsLinear(entry);
    const Source whole = {name, found.mapped(), {.transposed = transposed || entry.transposed}};
    const std::vector<int64_t>& shape = whole.tensor.shape;
    if (!whole.tensor.dtype()) {
      Refuse(whole, fmt::format("has the type {}, but no quantization_config says how to read it; "
                                "use BF16, F16 or F32, with --quantization",
                                NameOf(whole.tensor.type)));
    }
    if (!entry.Takes(transposed ? Reversed(shape) : shape)) {
      Refuse(whole,
             fmt::format("has the shape {:.80}, but config.json implies {}; use the config.json "
                         "that belongs to these weights",
                         fmt::to_string(shape),
                         whole.rows.transposed ? Reversed(entry.shape) : entry.shape));
    }
    Share(entry, whole);
  }

  // Gives each of the entry's slots its rows.
  void Share(const TensorEntry& entry, Source source) {
    const size_t row_size = entry.shape.size() > 1 ? entry.shape.back() : 1;
    source.rows.all = StoredTensor{.shape = entry.shape}.elements() / row_size;
    for (size_t slot = entry.first_slot; slot < entry.first_slot + entry.slots; ++slot) {
      source.rows.first += source.rows.count;
      source.rows.count = table_.slots[slot].elements() / row_size;
      if (sources_[slot].name.empty()) {
        sources_[slot] = source;
      } else {
        CheckCopy(sources_[slot], source);
      }
    }
  }

  const WeightTable& table_;
  Checkpoint& checkpoint_;
  bool transposed_;
  std::span<Source> sources_;
  std::array<std::optional<NamedScheme>, 2> first_codes_;  // Of dense layers, and of experts.
};

}  // namespace

Checkpoint Checkpoint::Open(const std::filesystem::path& folder) {
  return {folder, ReadStoredFormat(folder), OpenCheckpoint(folder)};
}

std::filesystem::path DraftFolderOf(const std::filesystem::path& folder) {
  std::error_code absent;
  return is_directory(folder / "mtp", absent) ? folder / "mtp" : folder;
}

Values Source::Read(SourceBuffer& buffer) const {
  if (codes) {
    codes->Read(static_cast<int>(rows.first), static_cast<int>(rows.count), buffer.bytes,
                buffer.scales);
    return QuantizedValues{reinterpret_cast<const uint8_t*>(buffer.bytes.data()),
                           buffer.scales.data()};
  }
  if (buffer.bytes.size() < bytes()) buffer.bytes.assign(bytes(), {});
  tensor.ReadRows(rows, buffer.bytes.data());
  return HostValues{tensor.dtype().value(), buffer.bytes.data()};
}

void Source::RefuseNotFinite() const {
  Refuse(*this, "holds a NaN or an infinity; use an intact checkpoint");
}

void TakeSources(const WeightTable& table, size_t first, size_t end, Checkpoint& checkpoint,
                 std::span<Source> sources) {
  const std::vector<TensorEntry> entries = AllEntries(table, first, end);
  SourceTaker taker(table, checkpoint, IsTransposed(checkpoint, entries), sources);
  for (const TensorEntry& entry : entries) taker.Take(entry);
}

std::vector<Source> SourcesOfList(const WeightTable& table, StoredTensors tensors) {
  Checkpoint list = {.tensors = std::move(tensors)};
  std::vector<Source> sources(table.slots.size());
  SourceTaker taker(table, list, /*transposed=*/false, sources);
  for (const TensorEntry& entry : table.tensors) {
    if (list.tensors.contains(entry.name)) taker.Take(entry);
  }
  return sources;
}

void DropIgnored(const WeightTable& table, Checkpoint& checkpoint) {
  for (const std::string& ignored : table.ignored_prefixes) {
    for (const std::string& prefix : Spellings(ignored)) {
      std::erase_if(checkpoint.tensors,
                    [&](const auto& tensor) { return tensor.first.starts_with(prefix); });
    }
  }
  if (!checkpoint.format.codes_of) return;
  for (const char* suffix :
       {".input_scale", ".input_zero_point", ".activation_scale", ".activation_zero_point",
        ".k_scale", ".v_scale", ".weight_scale_2", ".weight_shape"}) {
    std::erase_if(checkpoint.tensors,
                  [&](const auto& tensor) { return tensor.first.ends_with(suffix); });
  }
}

std::vector<TensorEntry> SingleEntries(const WeightTable& table) {
  std::vector<TensorEntry> singles(table.slots.size());
  for (const TensorEntry& entry : table.tensors) {
    for (size_t i = 0; i < entry.slots; ++i) {
      const size_t slot = entry.first_slot + i;
      if (!singles[slot].name.empty()) continue;
      singles[slot] = entry;
      if (entry.shape.size() < 3) continue;
      // The family publishes its experts only fused.
      const size_t parts = entry.slots / entry.shape[0];
      singles[slot] = {
          fmt::format("{}.experts.{}.{}.weight", ModuleOf(entry), i / parts, i % parts),
          {entry.shape[1] / static_cast<int64_t>(parts), entry.shape[2]},
          slot};
    }
  }
  return singles;
}

std::string ModuleOf(const TensorEntry& entry) {
  return entry.name.substr(0, entry.name.rfind('.'));
}

Scheme SchemeOf(const Slot& slot) {
  const auto* part = std::get_if<MatrixPart>(&slot.place);
  return part == nullptr ? Scheme{} : part->matrix.shape.scheme;
}

}  // namespace waybill
