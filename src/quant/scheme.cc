#include "quant/scheme.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/errors.h"
#include "base/json_text.h"

namespace waybill {
namespace {

using enum Element;

constexpr Scheme kWeightInt8 = {.weight = kInt8};
constexpr Scheme kWeightInt4 = {.weight = kInt4, .rotation = kGroupSize};
constexpr Scheme kBlockFp8 = {.weight = kE4m3, .weight_span = Span::kBlock, .activation = kE4m3};
constexpr Scheme kRowFp8 = {
    .weight = kE4m3, .weight_span = Span::kRow, .activation = kE4m3, .activation_span = Span::kRow};
constexpr Scheme kW4aFp8 = {
    .weight = kInt4, .activation = kE4m3, .activation_span = Span::kRow, .rotation = kGroupSize};
constexpr Scheme kW4a8 = {.weight = kInt4, .activation = kInt8, .rotation = kGroupSize};
constexpr Scheme kW8a8 = {.weight = kInt8, .activation = kInt8, .rotation = kGroupSize};

struct Entry {
  std::string_view name;
  Scheme experts, dense;
};

constexpr std::array kEntries = {
    Entry{"bf16", {}, {}},
    Entry{"w4afp8", kW4aFp8, kBlockFp8},
    Entry{"block_wise_fp8", kBlockFp8, kBlockFp8},
    Entry{"wfp8afp8", kRowFp8, kRowFp8},
    Entry{"tensor_wise_fp8", kRowFp8, kRowFp8},
    Entry{"w4a8", kW4a8, kW8a8},
    Entry{"w8a8", kW8a8, kW8a8},
    Entry{"wint8", kWeightInt8, kWeightInt8},
    Entry{"wint4", kWeightInt4, kWeightInt8},
};

const Entry& Find(std::string_view name, std::string_view field) {
  if (name.empty() || name == "none" || name == "None") return kEntries.front();
  const auto* entry = std::ranges::find(kEntries, name, &Entry::name);
  if (entry != kEntries.end()) return *entry;
  throw ConfigError(fmt::format("{} is {:?}, which waybill does not serve; use one of {}", field,
                                name,
                                fmt::join(std::views::transform(kEntries, &Entry::name), ", ")));
}

std::string ReadName(const nlohmann::json& json, const char* key) {
  const auto found = json.find(key);
  if (found == json.end() || found->is_null()) return "";
  if (found->is_string()) return *found;
  throw ConfigError(fmt::format("--quantization's {} is {}; give a name", key, found->dump()));
}

Quantization FromEntry(const Entry& entry) {
  return {std::string(entry.name), entry.experts, entry.dense};
}

Quantization FromJson(std::string_view text) {
  constexpr std::string_view kExample =
      R"({"quantization": "mix_quant", "moe_quant_type": "w4afp8", )"
      R"("dense_quant_type": "block_wise_fp8"})";
  const auto json = ParseJsonFlag("--quantization", text, kExample);
  if (!json.contains("quantization")) {
    throw ConfigError(fmt::format("--quantization must be a name, or JSON such as {}", kExample));
  }
  const std::string name = ReadName(json, "quantization");
  if (name != "mix_quant") return FromEntry(Find(name, "--quantization"));
  for (const char* key : {"kv_cache_quant_type", "image_moe_quant_type"}) {
    if (ReadName(json, key).empty()) continue;
    throw ConfigError(fmt::format("--quantization's {} is not supported; remove it", key));
  }
  const Entry& experts = Find(ReadName(json, "moe_quant_type"), "--quantization's moe_quant_type");
  const Entry& dense =
      Find(ReadName(json, "dense_quant_type"), "--quantization's dense_quant_type");
  return {fmt::format("{} experts with {} dense layers", experts.name, dense.name), experts.experts,
          dense.dense};
}

}  // namespace

Quantization ParseQuantization(std::string_view value, int group_size) {
  Quantization result = value.find('{') == std::string_view::npos
                            ? FromEntry(Find(value, "--quantization"))
                            : FromJson(value);
  if (group_size == 0) return result;
  if (group_size != -1 && group_size != kGroupSize) {
    throw ConfigError(fmt::format(
        "--quant-group-size is {}; use -1 (one scale a token) or 128 (one a group)", group_size));
  }
  if (result.experts.activation == kBf16) {
    throw ConfigError(fmt::format(
        "--quant-group-size is set, but {} does not quantize activations; remove the flag, or use "
        "--quantization w4afp8",
        result.name));
  }
  result.experts.activation_span = group_size == kGroupSize ? Span::kGroup : Span::kRow;
  return result;
}

}  // namespace waybill
