// Where each tensor of a checkpoint goes, by name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "device/device.h"
#include "model/config.h"
#include "model/decoder_weights.h"

namespace waybill {

struct MatrixPart {
  Matrix matrix;
  int index = 0;  // kNotHeld for an expert of other ranks.
  int part = 0;
};

struct VectorPart {
  Vector vector;
  int first = 0;
  int count = 0;
};

// What one call of Device::Put() fills, or two if there is a copy.
struct Slot {
  std::variant<MatrixPart, VectorPart> place;
  RandomValues dummy;
  Matrix copy;  // Optional, and takes the same values: a quantized head.

  size_t elements() const;
  // Every rank has the same slots, so that names, shapes and dummy weights do not depend on the
  // placement. Put() does nothing for one that is not held.
  bool held() const;
  // False if a value is not finite.
  [[nodiscard]] bool Put(Device& device, const Values& values) const;
};

// A tensor whose values, in their own order, fill consecutive slots.
struct TensorEntry {
  std::string name;
  std::vector<int64_t> shape;
  size_t first_slot = 0;
  size_t slots = 1;
  bool transposed = false;  // A matrix that every layout stores as [input][output].

  // Whether values of that shape fit it.
  bool Takes(std::span<const int64_t> given) const;
};

// A slot may be reached by several tensors, such as one expert's and that of all experts fused.
// The published form is listed first.
struct WeightTable {
  std::vector<Slot> slots;
  std::vector<TensorEntry> tensors;
  size_t head_slot = 0;
  size_t text_slots = 0;    // The first ones, before those of a vision tower.
  size_t target_slots = 0;  // The others, which follow them, are the draft layer's.
  // Of the tensors for multi-token prediction. Those that are not listed above have no use.
  std::vector<std::string> ignored_prefixes;
};

// Requires weights that lie in an arena.
WeightTable MakeWeightTable(const ModelConfig& config, const DecoderWeights& weights);

// For the names and shapes alone: its slots must not be filled.
WeightTable MakeTableOfShapes(const Sizing& device, const ModelConfig& config);

}  // namespace waybill
