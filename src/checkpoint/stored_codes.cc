#include "checkpoint/stored_codes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr std::string_view kUnquantized = "use the unquantized checkpoint, with --quantization";

[[noreturn]] void Refuse(const StoredTensor& tensor, std::string_view name, std::string_view why) {
  throw FileError(fmt::format("{}: {} {}", tensor.file->path().string(), name, why));
}

std::vector<int64_t> Oriented(int64_t outputs, int64_t inputs, bool transposed) {
  return transposed ? std::vector{inputs, outputs} : std::vector{outputs, inputs};
}

int Runs(int size, int each) { return each == kWholeDimension ? 1 : CeilDiv(size, each); }

void CheckShape(const StoredTensor& tensor, std::string_view name, std::vector<int64_t> implied) {
  const auto without_ones = [](std::vector<int64_t> shape) {
    std::erase(shape, 1);
    return shape;
  };
  if (without_ones(tensor.shape) == without_ones(implied)) return;
  Refuse(tensor, name,
         fmt::format("has the shape {:.80}, but the config implies {}; use the config that belongs "
                     "to these weights",
                     fmt::to_string(tensor.shape), implied));
}

// Writers disagree on the sign of a byte that holds no integer, and Paddle keeps e4m3 in int8.
bool HoldsCodesOf(StoredType type, const CodeFormat& format) {
  if (type == StoredCodes::CodeType(format)) return true;
  const bool pairs =
      format.packing == Packing::kInputPairs || format.packing == Packing::kOutputPairs;
  return (pairs || format.transposed) && (type == StoredType::kInt8 || type == StoredType::kUint8);
}

void RefuseCorrections(const std::string& module, StoredTensors& tensors) {
  for (const char* suffix : {".weight_zero_point", ".weight_g_idx"}) {
    const auto found = tensors.find(module + suffix);
    if (found == tensors.end()) continue;
    Refuse(found->second, found->first,
           fmt::format("is there, but waybill reads only symmetric codes in their own order; {}",
                       kUnquantized));
  }
  const auto factors = tensors.extract(module + ".pre_quant_scale");
  if (!factors) return;
  const StoredTensor& tensor = factors.mapped();
  if (tensor.dtype() && std::ranges::all_of(tensor.ReadFloats(), [](float x) { return x == 1; })) {
    return;
  }
  Refuse(tensor, factors.key(),
         fmt::format("is not all ones, but waybill does not scale inputs; {}", kUnquantized));
}

constexpr std::byte Nibble(std::byte pair, int which, bool with_offset) {
  const int nibble = std::to_integer<int>(pair) >> 4 * which & 15;
  return static_cast<std::byte>((with_offset ? nibble : nibble ^ 8) - 8);
}

// `stored` is the row that holds `output`.
void UnpackRow(const CodeFormat& format, const std::byte* stored, int output,
               std::span<std::byte> codes) {
  const bool words = format.packing == Packing::kWords;
  if (format.packing == Packing::kBytes) {
    std::copy_n(stored, codes.size(), codes.begin());
  } else if (format.packing == Packing::kOutputPairs) {
    for (size_t k = 0; k < codes.size(); ++k) codes[k] = Nibble(stored[k], output % 2, false);
  } else if (format.scheme.weight == Element::kInt4) {
    for (size_t k = 0; k < codes.size(); ++k) codes[k] = Nibble(stored[k / 2], k % 2, words);
  } else {
    for (size_t k = 0; k < codes.size(); ++k) codes[k] = stored[k] ^ std::byte{0x80};
  }
}

}  // namespace

StoredCodes::StoredCodes(const std::string& module, const CodeFormat& format, int outputs,
                         int inputs, StoredTensors& tensors)
    : name_(fmt::format("{}.{}", module, format.codes)),
      format_(format),
      outputs_(outputs),
      inputs_(format.padded ? RoundUp(inputs, kGroupSize) : inputs),
      codes_(std::move(tensors.extract(name_).mapped())) {
  RefuseCorrections(module, tensors);
  if (!HoldsCodesOf(codes_.type, format)) {
    Refuse(codes_, name_,
           fmt::format("has the type {}, but the config implies {}; use the config that belongs to "
                       "these weights",
                       NameOf(codes_.type), NameOf(CodeType(format))));
  }
  CheckShape(codes_, name_, CodeShape(format, outputs, inputs));

  const std::string scales_name = fmt::format("{}.{}", module, format.scales);
  auto scales = tensors.extract(scales_name);
  if (!scales || !scales.mapped().dtype()) {
    Refuse(codes_, name_, fmt::format("needs floats in {}; download it again", scales_name));
  }
  scales_ = std::move(scales.mapped());
  if (format.scale_inputs == kEqualRuns) {
    const size_t runs = std::max<size_t>(scales_.elements() / outputs, 1);
    if (runs > 1 && inputs % (runs * kGroupSize) != 0) {
      Refuse(scales_, scales_name,
             fmt::format("has {} scales for {} inputs, but a group must be a multiple of 128; {}",
                         runs, inputs, kUnquantized));
    }
    format_.scale_inputs = runs == 1 ? kWholeDimension : static_cast<int>(inputs / runs);
  }
  CheckShape(scales_, scales_name, ScaleShape(format_, outputs, inputs));
}

StoredType StoredCodes::CodeType(const CodeFormat& format) {
  if (format.packing == Packing::kWords) return StoredType::kInt32;
  return format.scheme.weight == Element::kE4m3 ? StoredType::kE4m3 : StoredType::kInt8;
}

std::vector<int64_t> StoredCodes::CodeShape(const CodeFormat& format, int outputs, int inputs) {
  if (format.padded) inputs = RoundUp(inputs, kGroupSize);
  if (format.packing == Packing::kOutputPairs) outputs = CeilDiv(outputs, 2);
  if (format.packing == Packing::kInputPairs) inputs = CeilDiv(inputs, 2);
  if (format.packing == Packing::kWords) {
    inputs = CeilDiv(inputs, format.scheme.weight == Element::kInt4 ? 8 : 4);
  }
  return Oriented(outputs, inputs, format.transposed);
}

std::vector<int64_t> StoredCodes::ScaleShape(const CodeFormat& format, int outputs, int inputs) {
  return Oriented(Runs(outputs, format.scale_outputs), Runs(inputs, format.scale_inputs),
                  format.scales_transposed);
}

void StoredCodes::Read(int first, int count, std::vector<std::byte>& codes,
                       std::vector<float>& scales) const {
  ReadCodes(first, count, codes);
  ReadScales(first, count, scales);
}

void StoredCodes::ReadCodes(int first, int count, std::vector<std::byte>& codes) const {
  const int per_row = format_.packing == Packing::kOutputPairs ? 2 : 1;
  const size_t rows = CeilDiv(outputs_, per_row);
  const size_t row_bytes = codes_.bytes() / rows;
  const size_t first_row = first / per_row;
  const size_t row_count = CeilDiv(first + count, per_row) - first_row;
  std::vector<std::byte> stored(row_count * row_bytes);
  codes_.ReadRows({rows, first_row, row_count, format_.transposed}, stored.data());

  const size_t padded = RoundUp(inputs_, kGroupSize);
  codes.assign(count * padded, {});
  for (int i = 0; i < count; ++i) {
    UnpackRow(format_, &stored[((first + i) / per_row - first_row) * row_bytes], first + i,
              std::span(codes).subspan(i * padded, inputs_));
  }
  const auto is_int4 = [](std::byte code) { return Nibble(code, 0, false) == code; };
  if (format_.packing == Packing::kBytes && format_.scheme.weight == Element::kInt4 &&
      !std::ranges::all_of(codes, is_int4)) {
    Refuse(codes_, name_, "holds codes of more than 4 bits; use the config that belongs to it");
  }
}

void StoredCodes::ReadScales(int first, int count, std::vector<float>& scales) const {
  const std::vector<float> stored = scales_.ReadFloats();
  const size_t rows = Runs(outputs_, format_.scale_outputs);
  const size_t columns = stored.size() / rows;
  const auto run_of = [](int at, int each) { return each == kWholeDimension ? 0 : at / each; };
  scales.clear();
  for (int output = first; output < first + count; ++output) {
    const size_t row = run_of(output, format_.scale_outputs);
    for (int input = 0; input < inputs_; input += kGroupSize) {
      const size_t column = run_of(input, format_.scale_inputs);
      const size_t at = format_.scales_transposed ? column * rows + row : row * columns + column;
      scales.push_back(stored[at] / format_.divisor);
    }
  }
}

}  // namespace waybill
