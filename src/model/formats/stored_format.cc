#include "model/formats/stored_format.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/errors.h"
#include "base/presence.h"
#include "model/formats/readers.h"

namespace waybill {
namespace formats {
namespace {

constexpr int kOwnVersion = 1;
constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr Scheme kPlainW4aFp8 = {
    .weight = Element::kInt4, .activation = Element::kE4m3, .activation_span = Span::kRow};

// Patterns may have wildcards, and name a module or any of those that hold it.
auto ReadExclusions(const ConfigFile& config) {
  std::vector<std::string> patterns;
  for (const char* key :
       {"modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"}) {
    for (const std::string& name : config.Strings(key)) patterns.push_back("*." + name + ".*");
  }
  return [patterns](std::string_view module) {
    const std::string dotted = fmt::format(".{}.", module);
    return std::ranges::any_of(patterns, [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), dotted.c_str(), 0) == 0;
    });
  };
}

StoredFormat ByKindOfLayer(const ConfigFile& config, const char* name, const CodeFormat& experts,
                           const CodeFormat& dense) {
  const auto is_excluded = ReadExclusions(config);
  return {.codes_of = [=](std::string_view module) -> std::optional<CodeFormat> {
            if (is_excluded(module)) return std::nullopt;
            return IsRoutedExpert(module) ? experts : dense;
          },
          .rest = {.name = name}};
}

StoredFormat ReadBlockFp8(const ConfigFile& config) {
  if (config.Ints("weight_block_size") != std::vector{kGroupSize, kGroupSize}) {
    Refuse(config, "weight_block_size", "waybill reads only blocks of [128, 128]");
  }
  return ByKindOfLayer(config, "block_wise_fp8", BlockFp8(), BlockFp8());
}

StoredFormat ReadSglangW4aFp8(const ConfigFile& config) {
  const CodeFormat experts = {.scheme = kPlainW4aFp8,
                              .packing = Packing::kInputPairs,
                              .scales = "weight_scale_inv",
                              .scale_inputs = ReadGroupSize(config, "group_size")};
  return ByKindOfLayer(config, "SGLang's W4AFP8", experts, BlockFp8());
}

StoredFormat ReadModelOpt(const ConfigFile& config) {
  if (config.Bool("has_zero_point").value_or(false)) {
    Refuse(config, "has_zero_point", "waybill reads only symmetric codes");
  }
  const std::string algorithm = config.String("quant_algo").value_or("");
  if (algorithm == "MIXED_PRECISION") return ReadSglangW4aFp8(config);
  if (algorithm != "W4A8_AWQ") {
    Refuse(config, "quant_algo", "waybill reads W4A8_AWQ and MIXED_PRECISION");
  }
  const CodeFormat format = {.scheme = kPlainW4aFp8,
                             .packing = Packing::kOutputPairs,
                             .scale_inputs = ReadGroupSize(config, "group_size")};
  return ByKindOfLayer(config, "ModelOpt's W4A8_AWQ", format, format);
}

StoredFormat ReadOwn(const ConfigFile& config) {
  if (config.Int("version", 0, kMaxInt) != kOwnVersion) {
    config.Refuse("version", fmt::format("this waybill reads version {}; upgrade it, or run "
                                         "`waybill quantize` again",
                                         kOwnVersion));
  }
  Quantization schemes;
  try {
    schemes = ParseQuantization(config.String("quantization").value_or(""),
                                config.Int("quant_group_size", -1, kGroupSize).value_or(0));
  } catch (const ConfigError& error) {
    config.Refuse("quantization", error.what());
  }
  return {.codes_of = [schemes](std::string_view module) -> std::optional<CodeFormat> {
            const Scheme& scheme = IsRoutedExpert(module) ? schemes.experts : schemes.dense;
            if (scheme.weight == Element::kBf16) return std::nullopt;
            return OwnCodeFormat(scheme);
          },
          .rest = schemes,
          .transposed = false};
}

StoredFormat ReadByMethod(const ConfigFile& config) {
  if (!config.Has("quant_method") && config.Has("quantization")) return ReadFastDeploy(config);
  const std::string method = config.String("quant_method").value_or("");
  if (method == "waybill") return ReadOwn(config);
  if (method == "fp8") return ReadBlockFp8(config);
  if (method == "w4afp8") return ReadSglangW4aFp8(config);
  if (method == "compressed-tensors") return ReadCompressedTensors(config);
  if (method == "modelopt" || (method.empty() && config.Has("quant_algo"))) {
    return ReadModelOpt(config);
  }
  Refuse(config, "quant_method",
         "waybill reads fp8, w4afp8, modelopt, compressed-tensors and waybill");
}

std::optional<ConfigFile> ReadSection(const std::filesystem::path& path, std::string_view key) {
  if (!IsPresent(path)) return std::nullopt;
  return ConfigFile(path).Object(key);
}

}  // namespace

CodeFormat BlockFp8() {
  return {.scheme = ParseQuantization("block_wise_fp8").dense,
          .scales = "weight_scale_inv",
          .scale_outputs = kGroupSize};
}

int ReadGroupSize(const ConfigFile& config, std::string_view key) {
  const int size = config.Int(key, -1, 1 << 20).value_or(kGroupSize);
  if (size == -1) return kWholeDimension;
  if (size > 0 && size % kGroupSize == 0) return size;
  Refuse(config, key, "waybill reads only multiples of 128");
}

void Refuse(const ConfigFile& config, std::string_view key, std::string_view reason) {
  config.Refuse(key,
                fmt::format("{}: use the unquantized checkpoint, with --quantization", reason));
}

}  // namespace formats

Quantization StoredFormat::Served(std::string_view expert_down, std::string_view dense) const {
  Quantization result = rest;
  if (const auto format = codes_of(dense)) result.dense = format->scheme;
  if (const auto format = expert_down.empty() ? std::nullopt : codes_of(expert_down)) {
    result.experts = format->scheme;
    if (rest.down_rotation > 0) result.experts.rotation = 0;
  }
  return result;
}

StoredFormat ReadStoredFormat(const std::filesystem::path& folder) {
  const auto config = formats::ReadSection(folder / "config.json", "quantization_config");
  // ModelOpt's own file says more than what it adds to config.json.
  if (config && config->String("quant_method") != "modelopt") return formats::ReadByMethod(*config);
  const auto beside = formats::ReadSection(folder / "hf_quant_config.json", "quantization");
  if (beside) return formats::ReadModelOpt(*beside);
  return config ? formats::ReadByMethod(*config) : StoredFormat{};
}

CodeFormat OwnCodeFormat(const Scheme& scheme) {
  return {.scheme = scheme,
          .packing = scheme.weight == Element::kInt4 ? Packing::kInputPairs : Packing::kBytes,
          .codes = "weight_codes",
          .scales = "weight_scales",
          .scale_outputs = scheme.weight_span == Span::kBlock ? kGroupSize : 1,
          .scale_inputs = scheme.weight_span == Span::kRow ? kWholeDimension : kGroupSize,
          .padded = true};
}

nlohmann::json OwnQuantizationConfig(const std::string& quantization, int group_size) {
  return {{"quant_method", "waybill"},
          {"version", formats::kOwnVersion},
          {"quantization", quantization},
          {"quant_group_size", group_size}};
}

}  // namespace waybill
