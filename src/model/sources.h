// Finds each slot's values in a checkpoint, whatever its layout and quantization.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "model/formats/stored_format.h"
#include "model/weight_table.h"

namespace waybill {

struct Checkpoint {
  // Throws FileError.
  static Checkpoint Open(const std::filesystem::path& folder);

  std::filesystem::path folder;
  StoredFormat format;
  StoredTensors tensors;
};

// The folder that holds the draft layer of the model in `folder`: its mtp/, if it has one.
std::filesystem::path DraftFolderOf(const std::filesystem::path& folder);

// Is kept from one read to the next, so that its memory is.
struct SourceBuffer {
  std::vector<std::byte> bytes;
  std::vector<float> scales;
};

// Where one slot's values are.
struct Source {
  std::string name;  // As the checkpoint spells it. Empty if it lacks them.
  StoredTensor tensor;
  RowRange rows;
  std::shared_ptr<const StoredCodes> codes;  // Null for floats.

  size_t bytes() const { return tensor.bytes() / rows.all * rows.count; }
  // Valid as long as `buffer` is untouched. Thread-safe. Throws FileError.
  Values Read(SourceBuffer& buffer) const;
  [[noreturn]] void RefuseNotFinite() const;
};

// Sets the sources of the slots in [first, end) that the checkpoint reaches, and takes their
// tensors out of it. `sources` has one for each slot. Throws FileError if a tensor does not fit.
void TakeSources(const WeightTable& table, size_t first, size_t end, Checkpoint& checkpoint,
                 std::span<Source> sources);

// Likewise for floats under the table's own names, in a time that suits a short list.
std::vector<Source> SourcesOfList(const WeightTable& table, StoredTensors tensors);

// Takes out what is known to have no use: static scales, and a draft layer that is off.
void DropIgnored(const WeightTable& table, Checkpoint& checkpoint);

// For each slot, an entry that fills it alone: the published one, if there is such.
std::vector<TensorEntry> SingleEntries(const WeightTable& table);

// The name without its last part.
std::string ModuleOf(const TensorEntry& entry);

// bf16 for a vector and for a router.
Scheme SchemeOf(const Slot& slot);

}  // namespace waybill
