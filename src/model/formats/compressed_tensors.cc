// The checkpoints of the library compressed-tensors, which LLM Compressor writes.
#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "model/formats/readers.h"
#include "text/bpe/regex.h"

namespace waybill::formats {
namespace {

// A list of modules: by name, by a pattern after "re:", or by their class.
class Targets {
 public:
  Targets(const ConfigFile& config, std::string_view key) {
    for (const std::string& target : config.Strings(key)) {
      if (!target.starts_with("re:")) {
        names_.insert(target);
        continue;
      }
      try {
        patterns_.emplace_back(fmt::format("^(?:{})", target.substr(3)));
      } catch (const FileError& error) {
        config.Refuse(key, error.what());
      }
    }
  }

  bool Names(std::string_view module) const {
    const auto matches = [&](const bpe::Regex& pattern) { return pattern.Finds(module); };
    return names_.contains(module) || std::ranges::any_of(patterns_, matches);
  }
  bool has_every_linear() const { return names_.contains("Linear"); }

 private:
  std::set<std::string, std::less<>> names_;
  std::vector<bpe::Regex> patterns_;
};

struct Group {
  Targets targets;
  CodeFormat format;
};

Element ReadElement(const ConfigFile& arguments, bool may_be_int4) {
  const bool is_float = arguments.String("type") == "float";
  if (!is_float && arguments.String("type").value_or("int") != "int") {
    Refuse(arguments, "type", "waybill reads int and float");
  }
  const int bits = arguments.Int("num_bits", 0, 64).value_or(8);
  if (bits == 8) return is_float ? Element::kE4m3 : Element::kInt8;
  if (bits == 4 && may_be_int4 && !is_float) return Element::kInt4;
  Refuse(arguments, "num_bits", "waybill takes 8 bits, or 4 for integer weights");
}

CodeFormat ReadWeights(const ConfigFile& weights) {
  CodeFormat format = {.scheme = {.weight = ReadElement(weights, true)}};
  if (!weights.Bool("symmetric").value_or(true)) {
    Refuse(weights, "symmetric", "waybill reads no zero points");
  }
  const std::string strategy = weights.String("strategy").value_or("");
  if (strategy == "group") {
    format.scale_inputs = ReadGroupSize(weights, "group_size");
  } else if (strategy == "channel" || strategy == "tensor") {
    format.scheme.weight_span = Span::kRow;
    format.scale_inputs = kWholeDimension;
    if (strategy == "tensor") format.scale_outputs = kWholeDimension;
  } else if (strategy == "block") {
    if (weights.Ints("block_structure") != std::vector{kGroupSize, kGroupSize}) {
      Refuse(weights, "block_structure", "waybill reads only blocks of [128, 128]");
    }
    if (format.scheme.weight != Element::kInt4) format.scheme.weight_span = Span::kBlock;
    format.scale_outputs = kGroupSize;
  } else {
    Refuse(weights, "strategy", "waybill reads tensor, channel, group and block");
  }
  return format;
}

// A static scale for a whole tensor gives way to one for each token.
void ReadActivations(const ConfigFile& group, Scheme& scheme) {
  constexpr std::string_view kKey = "input_activations";
  if (const std::optional<ConfigFile> inputs = group.Object(kKey)) {
    scheme.activation = ReadElement(*inputs, false);
    scheme.activation_span = inputs->String("strategy") == "group" ? Span::kGroup : Span::kRow;
  }
  const bool widened = scheme.weight == Element::kInt8 && scheme.activation == Element::kBf16;
  if (scheme.weight == scheme.activation || scheme.weight == Element::kInt4 || widened) return;
  Refuse(group, kKey, "8-bit weights need inputs of their own type, or bf16 ones if they are int8");
}

// `config` holds the format that the group may leave out.
CodeFormat ReadCodeFormat(const ConfigFile& config, const ConfigFile& group,
                          const ConfigFile& weights) {
  CodeFormat format = ReadWeights(weights);
  ReadActivations(group, format.scheme);
  const ConfigFile& holder = group.Has("format") ? group : config;
  const std::string name = holder.String("format").value_or("");
  if (name == "pack-quantized" && format.scheme.weight != Element::kE4m3) {
    format.packing = Packing::kWords;
    format.codes = "weight_packed";
  } else if (name != "float-quantized" && name != "int-quantized" && name != "naive-quantized") {
    Refuse(holder, "format", "waybill reads pack-quantized, float-quantized and int-quantized");
  }
  return format;
}

}  // namespace

StoredFormat ReadCompressedTensors(const ConfigFile& config) {
  for (const char* key : {"transform_config", "sparsity_config"}) {
    const std::optional<ConfigFile> section = config.Object(key);
    if (!section || section->String("format") == "dense") continue;
    Refuse(config, key, "waybill reads neither transformed nor sparse weights");
  }
  const std::optional<ConfigFile> listed = config.Object("config_groups");
  if (!listed) Refuse(config, "config_groups", "it must say what is quantized");
  std::vector<Group> groups;
  for (const std::string& key : listed->Keys()) {
    const std::optional<ConfigFile> group = listed->Object(key);
    const std::optional<ConfigFile> weights = group ? group->Object("weights") : std::nullopt;
    if (weights) groups.push_back({{*group, "targets"}, ReadCodeFormat(config, *group, *weights)});
  }
  const Targets ignored(config, "ignore");
  const auto codes_of = [groups, ignored](std::string_view module) -> std::optional<CodeFormat> {
    if (ignored.Names(module)) return std::nullopt;
    for (const Group& group : groups) {
      if (group.targets.Names(module)) return group.format;
    }
    for (const Group& group : groups) {
      if (group.targets.has_every_linear()) return group.format;
    }
    return std::nullopt;
  };
  return {.codes_of = codes_of, .rest = {.name = "compressed-tensors"}};
}

}  // namespace waybill::formats
