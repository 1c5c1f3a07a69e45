// Matrices that a checkpoint holds quantized, in any of the published layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"
#include "quant/scheme.h"

namespace waybill {

// Integers are in two's complement, and the first of a pair is the low nibble.
enum class Packing : uint8_t {
  kBytes,
  kInputPairs,
  kOutputPairs,
  kWords,  // Consecutive inputs fill an int32 from its low end, each with half its range added.
};

// For what shares a scale: the whole of a dimension, or as many equal runs as the tensor has.
constexpr int kWholeDimension = 0;
constexpr int kEqualRuns = -1;

// A weight is code * scale / divisor.
struct CodeFormat {
  Scheme scheme;
  Packing packing = Packing::kBytes;
  std::string_view codes = "weight";  // Both follow the name of a module and a dot.
  std::string_view scales = "weight_scale";
  int scale_outputs = 1;
  int scale_inputs = kGroupSize;  // A multiple of it, or one of the two above.
  float divisor = 1;
  bool transposed = false;  // Inputs are the first dimension.
  bool scales_transposed = false;
  bool padded = false;  // To whole groups.
};

// One module's codes and scales.
class StoredCodes {
 public:
  // Takes the module's tensors out of `tensors`, which must hold its codes. Throws FileError if
  // a type or a shape is wrong, or if they come with something that would change their meaning.
  StoredCodes(const std::string& module, const CodeFormat& format, int outputs, int inputs,
              StoredTensors& tensors);

  // What a writer gives the two tensors.
  static StoredType CodeType(const CodeFormat& format);
  static std::vector<int64_t> CodeShape(const CodeFormat& format, int outputs, int inputs);
  static std::vector<int64_t> ScaleShape(const CodeFormat& format, int outputs, int inputs);

  // Gives `count` outputs as QuantizedValues has them. Thread-safe. Throws FileError.
  void Read(int first, int count, std::vector<std::byte>& codes, std::vector<float>& scales) const;

 private:
  void ReadCodes(int first, int count, std::vector<std::byte>& codes) const;
  void ReadScales(int first, int count, std::vector<float>& scales) const;

  std::string name_;
  CodeFormat format_;
  int outputs_;
  int inputs_;
  StoredTensor codes_;
  StoredTensor scales_;
};

}  // namespace waybill
