#include "model/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "base/presence.h"
#include "checkpoint/config_file.h"
#include "model/family.h"
#include "model/formats/stored_format.h"
#include "model/rope_config.h"
#include "model/vision_config.h"
#include "quant/combine_tree.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

// Far above any published model. They keep every width within an int and every size within 64 bits.
constexpr int kMaxVocabulary = 1 << 21;
constexpr int kMaxHidden = 1 << 16;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxLayers = 512;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadDim = 512;

template <class T>
std::string_view KeyOf(const ConfigFile& file, const Setting<T>& setting) {
  for (const std::string_view key : {setting.key, setting.alias, setting.last_alias}) {
    if (file.Has(key)) return key;
  }
  return setting.key;
}

bool Read(const ConfigFile& file, const Setting<bool>& setting) {
  return file.Bool(KeyOf(file, setting)).value_or(setting.fallback);
}

int Read(const ConfigFile& file, const Setting<int>& setting, int least, int most) {
  return file.Int(KeyOf(file, setting), least, most).value_or(setting.fallback);
}

float Read(const ConfigFile& file, const Setting<double>& setting, double least = 1e-6,
           double most = 1e6) {
  return file.Number(KeyOf(file, setting), least, most).value_or(setting.fallback);
}

void RefuseErnie5(const ConfigFile& file, std::string_view key, const std::string& name) {
  if (name.starts_with("Ernie5_5") || name.starts_with("ernie5_5")) {
    file.Refuse(key, fmt::format("{:.80?} is ERNIE 5.5, another architecture, with latent experts, "
                                 "windowed attention and four residual streams, which waybill does "
                                 "not have; use ERNIE 4.5",
                                 name));
  }
  if (name.starts_with("Ernie5") || name.starts_with("ernie5")) {
    file.Refuse(key, fmt::format("{:.80?} is ERNIE 5.0, whose weights, config and code are "
                                 "unpublished, so waybill cannot serve it; use ERNIE 4.5",
                                 name));
  }
}

const Family& ReadFamily(const ConfigFile& file) {
  const std::string type = file.String("model_type").value_or("");
  RefuseErnie5(file, "model_type", type);
  for (const std::string& name : file.Strings("architectures"))
    RefuseErnie5(file, "architectures", name);
  const Family* found = FindFamily(type);
  if (file.Has("vision_config") && (found == nullptr || !found->has_vision())) {
    file.Refuse("vision_config", "of vision-language models, waybill serves only ERNIE 4.5 VL");
  }
  if (found != nullptr) return *found;
  std::vector<std::string_view> served;
  for (const Family& family : Families()) served.push_back(family.model_type);
  file.Refuse("model_type", fmt::format("waybill serves {}", fmt::join(served, ", ")));
}

void RefuseOtherFeatures(const ConfigFile& file, const Family& family) {
  const std::string activation = file.String("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    file.Refuse("hidden_act", "waybill serves only silu");
  }
  if (file.Bool("use_sliding_window").value_or(false) && !file.IsNull("sliding_window")) {
    file.Refuse("use_sliding_window", "waybill serves only full attention");
  }
  for (const std::string& type : file.Strings("layer_types")) {
    if (type == "full_attention") continue;
    file.Refuse("layer_types",
                fmt::format("waybill serves only full_attention, not {:.80?}", type));
  }
  if (Read(file, family.head_bias)) {
    file.Refuse(family.head_bias.key, "that gives the head a bias, which waybill does not serve");
  }
}

void ReadHeads(const ConfigFile& file, const CommonDefaults& defaults, DecoderShape& shape) {
  shape.heads = Read(file, {defaults.heads, "num_attention_heads"}, 1, kMaxHeads);
  constexpr std::string_view kKvHeads = "num_key_value_heads";
  const bool ungrouped = defaults.kv_heads == 0 || file.IsNull(kKvHeads);
  shape.kv_heads =
      Read(file, {ungrouped ? shape.heads : defaults.kv_heads, kKvHeads}, 1, kMaxHeads);
  if (shape.heads % shape.kv_heads != 0) {
    file.Refuse(kKvHeads, fmt::format("it must divide num_attention_heads ({})", shape.heads));
  }
  const int head_dim = defaults.head_dim == 0 ? shape.hidden / shape.heads : defaults.head_dim;
  shape.head_dim = Read(file, {head_dim, "head_dim"}, 2, kMaxHeadDim);
  if (shape.head_dim < 2 || shape.head_dim > kMaxHeadDim) {
    file.Refuse("head_dim", fmt::format("hidden_size / num_attention_heads is {}, not from 2 to {}",
                                        head_dim, kMaxHeadDim));
  }
}

DecoderShape ReadShape(const ConfigFile& file, const Family& family) {
  const CommonDefaults& defaults = family.defaults;
  DecoderShape shape;
  shape.vocabulary = Read(file, {defaults.vocabulary, "vocab_size"}, 1, kMaxVocabulary);
  shape.hidden = Read(file, {defaults.hidden, "hidden_size"}, 1, kMaxHidden);
  shape.layers = Read(file, {defaults.layers, "num_hidden_layers"}, 1, kMaxLayers);
  const std::string_view removed = family.removed_layers_key;
  shape.layers -= file.IsBool(removed) ? static_cast<int>(file.Bool(removed) == true)
                                       : file.Int(removed, 0, shape.layers - 1).value_or(0);
  if (shape.layers == 0) file.Refuse(removed, "that leaves no layer");
  ReadHeads(file, defaults, shape);
  shape.norm_epsilon = Read(file, Setting<double>{defaults.norm_epsilon, "rms_norm_eps"}, 0, 1);
  shape.embedding_scale = Read(file, family.embedding_scale);
  shape.attention_scale = Read(file, family.attention_scale);
  if (shape.attention_scale == 0) shape.attention_scale = 1 / std::sqrt(shape.head_dim);
  shape.residual_scale = Read(file, family.residual_scale);
  shape.logit_divisor = Read(file, family.logit_divisor);
  return shape;
}

std::vector<bool> ReadMoeLayers(const ConfigFile& file, const MoeSettings& moe, int layers) {
  const int first = Read(file, moe.first_layer, 0, kMaxLayers);
  const int last = Read(file, moe.last_layer, -1, kMaxLayers);
  const int interval = Read(file, moe.interval, 1, kMaxLayers);
  const std::vector<int> dense = file.Ints(moe.dense_layers_key);
  std::vector<bool> is_moe(layers);
  if (Read(file, moe.experts, 0, kMaxExperts) == 0) return is_moe;
  for (int layer = first; layer < layers && (last < 0 || layer <= last); ++layer) {
    is_moe[layer] = (layer + 1) % interval == 0 && std::ranges::count(dense, layer) == 0;
  }
  const std::vector<std::string> types = file.Strings(moe.layer_types_key);
  if (types.empty()) return is_moe;
  if (std::ssize(types) != layers)
    file.Refuse(moe.layer_types_key, "it needs an entry for each layer");
  for (int layer = 0; layer < layers; ++layer) is_moe[layer] = types[layer] == "sparse";
  return is_moe;
}

Router ReadRouter(const ConfigFile& file, const MoeSettings& moe, int experts) {
  Router router = {.gate = moe.gate};
  router.runs = Read(file, moe.runs, 1, std::max(experts / 2, 1));
  if (experts % router.runs != 0) {
    file.Refuse(moe.runs.key, fmt::format("it must divide the {} experts", experts));
  }
  router.kept_runs = Read(file, moe.kept_runs, 1, router.runs);
  router.normalize = Read(file, moe.normalize);
  router.least_sum = Read(file, moe.least_sum, 0, 1);
  router.scale = Read(file, moe.scale);
  return router;
}

void ReadExperts(const ConfigFile& file, const MoeSettings& moe, ModelConfig& config) {
  DecoderShape& shape = config.shape;
  shape.experts = Read(file, moe.experts, 1, kMaxExperts);
  shape.top_k = Read(file, moe.top_k, 1, kMaxTopK);
  shape.expert_width = Read(file, moe.expert_width, 1, kMaxWidth);
  config.shared_width =
      shape.expert_width * Read(file, moe.shared_experts, 0, kMaxWidth / shape.expert_width);
  config.router = ReadRouter(file, moe, shape.experts);
  const int candidates = shape.experts / config.router.runs * config.router.kept_runs;
  if (shape.top_k <= candidates) return;
  file.Refuse(
      KeyOf(file, moe.top_k),
      fmt::format("a token cannot choose {} of {} experts; lower it", shape.top_k, candidates));
}

// Only the tensors tell whether a checkpoint has the layer: `transformers` drops them and keeps
// num_nextn_predict_layers.
void AddDraft(const Family& family, ModelConfig& config) {
  if (!family.draft) {
    std::vector<std::string_view> drafting;
    for (const Family& other : Families()) {
      if (other.draft) drafting.push_back(other.model_type);
    }
    throw ConfigError(fmt::format(
        "a {} model has no multi-token-prediction layer, as {} have; use the method ngram in "
        "--speculative-config",
        family.model_type, fmt::join(drafting, " and ")));
  }
  config.shape.draft_layers = 1;
  config.draft = family.draft->config;
}

void ReadFeedForward(const ConfigFile& file, const Family& family, ModelConfig& config) {
  DecoderShape& shape = config.shape;
  config.is_moe = ReadMoeLayers(file, family.moe, shape.layers);
  shape.moe_layers = std::count(config.is_moe.begin(), config.is_moe.end(), true);
  if (shape.moe_layers > 0) ReadExperts(file, family.moe, config);
  config.router_bias =
      !family.moe_tensors.router_bias.published.empty() && Read(file, family.moe.biased);
  if (shape.moe_layers == 0) config.draft.is_moe = false;
  if (shape.moe_layers < shape.layers || (shape.draft_layers > 0 && !config.draft.is_moe)) {
    config.ffn_width = Read(file, {family.defaults.ffn_width, "intermediate_size"}, 1, kMaxWidth);
  }
  shape.dense_width = std::max(config.ffn_width, config.shared_width);
}

// The loader refuses any layer that is not stored as those of the last MoE layer are.
void ApplyStoredFormat(const fs::path& folder, const Family& family, ModelConfig& config) {
  const StoredFormat format = ReadStoredFormat(folder);
  if (!format.codes_of) return;
  DecoderShape& shape = config.shape;
  int layer = shape.layers - 1;
  while (shape.moe_layers > 0 && !config.is_moe[layer]) --layer;
  const std::string prefix = fmt::format("model.layers.{}.", layer);
  const std::string_view experts = family.moe_tensors.each_expert;
  const Quantization stored =
      format.Served(experts.empty() ? "" : fmt::format("{}{}0.down_proj", prefix, experts),
                    prefix + "self_attn.o_proj");
  const int widths = std::gcd(shape.expert_width, shape.image_expert_width);
  if (stored.down_rotation > 0 && widths % stored.down_rotation != 0) {
    throw FileError(fmt::format(
        "{}: quantization_config.hadamard_block_size is {}, but must divide the experts' width; "
        "use the config.json that belongs to these weights",
        (folder / "config.json").string(), stored.down_rotation));
  }
  const Quantization asked = std::exchange(shape.quantization, stored);
  if (asked.name == Quantization().name) return;
  if (asked.experts == stored.experts && asked.dense == stored.dense) return;
  spdlog::warn("--quantization is ignored, since the checkpoint is quantized already ({})",
               stored.name);
}

std::vector<TokenId> ReadEosTokens(const ConfigFile& file,
                                   const std::optional<ConfigFile>& generation, TokenId fallback,
                                   int vocabulary) {
  constexpr std::string_view kKey = "eos_token_id";
  std::vector<TokenId> tokens = file.Ints(kKey);
  if (generation) std::ranges::copy(generation->Ints(kKey), std::back_inserter(tokens));
  if (tokens.empty() && !file.Has(kKey) && !file.IsNull(kKey)) tokens.push_back(fallback);
  std::erase_if(tokens, [&](TokenId token) { return token < 0 || token >= vocabulary; });
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

SamplingDefaults ReadSamplingDefaults(const ConfigFile& file) {
  SamplingDefaults defaults = {
      .temperature = file.Number("temperature", 0, 1e6),
      .top_k = file.Int("top_k", -1, std::numeric_limits<int>::max()),
      .top_p = file.Number("top_p", 0, 1),
      .min_p = file.Number("min_p", 0, 1),
      .repetition_penalty = file.Number("repetition_penalty", 1e-3, 1e3),
  };
  if (defaults.top_k == -1) defaults.top_k = 0;
  return defaults;
}

}  // namespace

ModelConfig ReadModelConfig(const fs::path& folder, const Quantization& quantization,
                            bool with_draft) {
  if (!IsPresent(folder / "config.json")) {
    throw FileError(fmt::format("{} has no config.json; give the folder of a Hugging Face model",
                                folder.string()));
  }
  const ConfigFile whole(folder / "config.json");
  const Family& family = ReadFamily(whole);
  RefuseOtherFeatures(whole, family);
  const ConfigFile file = family.has_vision() ? whole.Object("text_config").value_or(whole) : whole;
  RefuseOtherFeatures(file, family);

  ModelConfig config = {
      .model_type = std::string(family.model_type),
      .shape = ReadShape(file, family),
      .tied_head = Read(file, Setting<bool>{family.defaults.tied_head, "tie_word_embeddings"}),
      .qk_norm = Read(file, family.qk_norm),
      .qkv_bias = Read(file, family.qkv_bias),
      .out_bias = Read(file, family.out_bias),
      .mlp_bias = Read(file, family.mlp_bias),
  };
  config.shape.quantization = quantization;
  RopeConfig rope = ReadRopeConfig(file, family, config.shape.head_dim);
  config.shape.rope = std::move(rope.rope);
  config.context_length = rope.context_length;
  if (with_draft) AddDraft(family, config);
  if (family.has_vision()) {
    ReadFeedForward(file, WithTextExperts(file, family, config.shape.layers), config);
    AddVision(folder, whole, file, config);
  } else {
    ReadFeedForward(file, family, config);
  }
  ApplyStoredFormat(folder, family, config);

  std::optional<ConfigFile> generation;
  if (const fs::path path = folder / "generation_config.json"; IsPresent(path)) {
    config.sampling = ReadSamplingDefaults(generation.emplace(path));
  }
  config.eos_tokens = ReadEosTokens(file, generation, family.defaults.eos, config.shape.vocabulary);
  return config;
}

}  // namespace waybill
