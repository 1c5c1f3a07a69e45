// FastDeploy's offline checkpoints, whose matrices are [inputs, outputs].
#include <fmt/format.h>

#include "base/errors.h"
#include "model/formats/readers.h"

namespace waybill::formats {
namespace {

// A config's entry for one kind of layer.
struct Choice {
  std::string_view key;
  std::string name;
  Quantization at_load;
};

Choice ReadChoice(const ConfigFile& config, std::string_view mixed_key) {
  const std::string_view key =
      config.String("quantization") == "mix_quant" ? mixed_key : "quantization";
  const std::string name = config.String(key).value_or("");
  try {
    return {key, name, ParseQuantization(name)};
  } catch (const ConfigError&) {
    Refuse(config, key, "waybill has no such scheme");
  }
}

CodeFormat ReadInt4(const ConfigFile& config, Scheme scheme) {
  if (config.Bool("is_permuted").value_or(true)) {
    Refuse(config, "is_permuted",
           "unless it is false, the codes are in a kernel's order, which has changed over time");
  }
  scheme.rotation = 0;
  const bool dynamic = config.Bool("moe_dynamic_quant").value_or(false);
  return {.scheme = scheme,
          .packing = Packing::kInputPairs,
          .codes = "quant_weight",
          .scale_inputs = kEqualRuns,
          .divisor = 7,
          .transposed = true,
          .scales_transposed = !dynamic};
}

std::optional<CodeFormat> ReadCodeFormat(const ConfigFile& config, const Choice& choice,
                                         bool experts) {
  if (choice.at_load.experts.weight == Element::kBf16) return std::nullopt;
  if (experts && (choice.name == "w4afp8" || choice.name == "w4a8")) {
    return ReadInt4(config, choice.at_load.experts);
  }
  if (choice.name != "block_wise_fp8") {
    Refuse(config, choice.key,
           "of FastDeploy's tensors, waybill reads block_wise_fp8, and w4afp8 and w4a8 experts");
  }
  CodeFormat format = BlockFp8();
  format.codes = "quant_weight";
  format.scales = "weight_scale";
  format.transposed = format.scales_transposed = true;
  return format;
}

int ReadRotation(const ConfigFile& config) {
  const int size = config.Int("hadamard_block_size", 0, 1 << 20).value_or(kGroupSize);
  if (size == 128 || size == 256 || size == 512) return size;
  Refuse(config, "hadamard_block_size", "waybill rotates 128, 256 or 512 inputs");
}

}  // namespace

StoredFormat ReadFastDeploy(const ConfigFile& config) {
  const Choice moe = ReadChoice(config, "moe_quant_type");
  const Choice other = ReadChoice(config, "dense_quant_type");
  if (config.String("image_moe_quant_type").value_or(moe.name) != moe.name) {
    Refuse(config, "image_moe_quant_type", "waybill has one scheme for all routed experts");
  }
  // Layers that are not stored quantized are quantized as they load, as FastDeploy does.
  const std::optional<bool> only_experts = config.Bool("is_moe_quantized");
  const bool all = config.Bool("is_quantized").value_or(!only_experts.has_value());
  const auto experts =
      all || only_experts.value_or(false) ? ReadCodeFormat(config, moe, true) : std::nullopt;
  const auto dense = all ? ReadCodeFormat(config, other, false) : std::nullopt;
  const int rotation =
      experts && experts->scheme.weight == Element::kInt4 ? ReadRotation(config) : 0;
  const auto codes_of = [=](std::string_view module) {
    if (!IsRoutedExpert(module)) return dense;
    std::optional<CodeFormat> format = experts;
    if (format && module.ends_with("down_proj")) format->scheme.rotation = rotation;
    return format;
  };
  return {.codes_of = codes_of,
          .rest = {fmt::format("FastDeploy's {} experts with {} dense layers", moe.at_load.name,
                               other.at_load.name),
                   moe.at_load.experts, other.at_load.dense, rotation},
          .quantizes_floats = true,
          .transposed = dense ? std::optional(true) : std::nullopt};
}

}  // namespace waybill::formats
