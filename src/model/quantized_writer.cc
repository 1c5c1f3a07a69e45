#include "model/quantized_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/files.h"
#include "checkpoint/byte_progress.h"
#include "checkpoint/shard_writer.h"
#include "model/family.h"
#include "model/loader.h"
#include "quant/rounding.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

// The model's slots, of which only the shapes are of use, and their values.
struct Contents {
  WeightTable table;
  std::vector<Source> sources;
};

// Only its tensors tell whether a checkpoint has a draft layer.
Contents FindContents(const fs::path& folder, const Quantization& schemes, const Sizing& device) {
  ModelConfig config = ReadModelConfig(folder, schemes);
  if (FindFamily(config.model_type)->draft) {
    const ModelConfig drafting = ReadModelConfig(folder, schemes, /*with_draft=*/true);
    const WeightTable table = MakeTableOfShapes(device, drafting);
    Checkpoint draft = Checkpoint::Open(DraftFolderOf(folder));
    std::vector<Source> sources(table.slots.size());
    TakeSources(table, table.target_slots, sources.size(), draft, sources);
    if (std::ranges::any_of(sources, [](const Source& s) { return !s.name.empty(); })) {
      config = drafting;
    }
  }
  device.CheckSupport(config.shape);
  WeightTable table = MakeTableOfShapes(device, config);
  std::vector<Source> sources = FindSources(folder, {}, table);
  for (const Source& source : sources) {
    if (source.codes) throw ConfigError(fmt::format("{} is quantized already", source.name));
  }
  return {std::move(table), std::move(sources)};
}

bool IsQuantized(const Slot& slot) { return SchemeOf(slot).weight != Element::kBf16; }

// A matrix that holds the slot alone.
MatrixShape ShapeAlone(const Slot& slot) {
  const auto& [matrix, index, part] = std::get<MatrixPart>(slot.place);
  return {.part_outputs = {matrix.shape.part_outputs[part]},
          .inputs = matrix.shape.inputs,
          .scheme = matrix.shape.scheme};
}

std::vector<PlannedTensor> PlanTensors(const Contents& contents) {
  std::vector<PlannedTensor> tensors;
  for (const TensorEntry& entry : SingleEntries(contents.table)) {
    const Slot& slot = contents.table.slots[entry.first_slot];
    if (!IsQuantized(slot)) {
      tensors.push_back({entry.name, contents.sources[entry.first_slot].tensor.type, entry.shape});
      continue;
    }
    const MatrixShape shape = ShapeAlone(slot);
    const CodeFormat format = OwnCodeFormat(shape.scheme);
    tensors.push_back({fmt::format("{}.{}", ModuleOf(entry), format.codes),
                       StoredCodes::CodeType(format),
                       StoredCodes::CodeShape(format, shape.outputs(), shape.inputs)});
    tensors.push_back({fmt::format("{}.{}", ModuleOf(entry), format.scales), StoredType::kF32,
                       StoredCodes::ScaleShape(format, shape.outputs(), shape.inputs)});
  }
  return tensors;
}

std::vector<uint8_t> EncodeCodes(const std::vector<float>& codes, Element element) {
  const auto integer = [&](size_t i) { return static_cast<int>(codes[i]); };
  std::vector<uint8_t> bytes(codes.size() / (element == Element::kInt4 ? 2 : 1));
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (element == Element::kInt4) {
      bytes[i] = (integer(2 * i) & 15) | (integer(2 * i + 1) & 15) << 4;
    } else {
      bytes[i] = element == Element::kE4m3 ? ToE4m3(codes[i]) : integer(i);
    }
  }
  return bytes;
}

// A back end repeats a scale for every row and group that shares it.
std::vector<float> DistinctScales(const reference::Quantized& values, const CodeFormat& format) {
  const size_t groups = values.groups;
  const size_t columns = format.scale_inputs == kWholeDimension ? 1 : groups;
  std::vector<float> scales;
  for (size_t at = 0; at < values.scales.size(); at += format.scale_outputs * groups) {
    scales.insert(scales.end(), &values.scales[at], &values.scales[at] + columns);
  }
  return scales;
}

void CheckFinite(const Source& source, const HostValues& values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (!IsFinite(LoadAsFloat(values.dtype, values.data, i))) source.RefuseNotFinite();
  }
}

uint64_t WriteTensors(const Contents& contents, const QuantizeOptions& options, Device& device) {
  size_t largest = 1;
  uint64_t total = 0;
  for (size_t i = 0; i < contents.sources.size(); ++i) {
    const Slot& slot = contents.table.slots[i];
    if (IsQuantized(slot)) largest = std::max(largest, device.PackedBytes(ShapeAlone(slot)));
    total += contents.sources[i].bytes();
  }
  const auto arena = device.Allocate(ArenaTag::kWeights, RoundUp(largest, kWeightAlignment));
  ShardWriter writer(options.output, PlanTensors(contents), options.shard_bytes);
  ByteProgress progress("Quantizing", options.model.string(), 0, total);
  SourceBuffer buffer;
  uint64_t done = 0;
  for (size_t i = 0; i < contents.sources.size(); ++i) {
    const Slot& slot = contents.table.slots[i];
    const Source& source = contents.sources[i];
    const Values values = source.Read(buffer);
    if (IsQuantized(slot)) {
      const Matrix matrix = {ShapeAlone(slot), arena->data()};
      if (!device.Put(matrix, 0, 0, values)) source.RefuseNotFinite();
      const reference::Quantized quantized = device.Unpack(matrix, 0, 0);
      const Scheme& scheme = matrix.shape.scheme;
      const std::vector<uint8_t> codes = EncodeCodes(quantized.codes, scheme.weight);
      const std::vector<float> scales = DistinctScales(quantized, OwnCodeFormat(scheme));
      writer.Write(std::as_bytes(std::span(codes)));
      writer.Write(std::as_bytes(std::span(scales)));
    } else {
      CheckFinite(source, std::get<HostValues>(values), slot.elements());
      writer.Write(std::span(buffer.bytes).first(source.bytes()));
    }
    progress.Advance(done += source.bytes());
  }
  return writer.total_bytes();
}

// The tokenizer, the chat templates and the like.
void CopySmallFiles(const fs::path& from, const fs::path& to) {
  create_directories(to);
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const fs::path name = entry.path().filename();
    const fs::path kind = name.extension();
    const bool wanted = kind == ".json" || kind == ".jinja" || kind == ".model" || kind == ".txt" ||
                        name == "LICENSE";
    if (!wanted || name == "config.json" || name.string().ends_with(".index.json")) continue;
    if (!entry.exists()) ThrowUnreadable(entry.path(), ENOENT);
    if (entry.is_regular_file()) fs::copy_file(entry.path(), to / name);
  }
}

void WriteConfig(const QuantizeOptions& options) {
  nlohmann::json config = ReadJsonFile(options.model / "config.json");
  config["quantization_config"] =
      OwnQuantizationConfig(options.quantization, options.quant_group_size);
  WriteFile(options.output / "config.json", config.dump(2) + '\n');
}

Quantization CheckRequest(const QuantizeOptions& options) {
  Quantization schemes = ParseQuantization(options.quantization, options.quant_group_size);
  if (schemes.experts == Scheme{} && schemes.dense == Scheme{}) {
    throw ConfigError("quantize needs a scheme, such as --quantization w4afp8");
  }
  if (ReadStoredFormat(options.model).codes_of) {
    throw ConfigError(fmt::format("{} is quantized already; serve it, or give the unquantized one",
                                  options.model.string()));
  }
  if (exists(options.output) && !(is_directory(options.output) && is_empty(options.output))) {
    throw ConfigError(
        fmt::format("{} exists; name a new or an empty folder", options.output.string()));
  }
  return schemes;
}

uint64_t WriteOrNothing(const Contents& contents, const QuantizeOptions& options, Device& device) {
  const bool created = create_directories(options.output);
  try {
    constexpr const char* kTemplates = "additional_chat_templates";
    CopySmallFiles(options.model, options.output);
    if (is_directory(options.model / kTemplates)) {
      CopySmallFiles(options.model / kTemplates, options.output / kTemplates);
    }
    const uint64_t bytes = WriteTensors(contents, options, device);
    WriteConfig(options);  // Last, so that a folder that has it is whole.
    return bytes;
  } catch (...) {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(options.output, ignored)) {
      fs::remove_all(entry.path(), ignored);
    }
    if (created) fs::remove(options.output, ignored);
    throw;
  }
}

}  // namespace

uint64_t WriteQuantized(const QuantizeOptions& options, Device& device) {
  try {
    const Quantization schemes = CheckRequest(options);
    return WriteOrNothing(FindContents(options.model, schemes, device), options, device);
  } catch (const fs::filesystem_error& fault) {
    throw FileError(fmt::format("cannot write {} ({}); make room, or choose another folder",
                                options.output.string(), fault.code().message()));
  }
}

}  // namespace waybill
