#include "model/vision_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/presence.h"
#include "model/rope_config.h"
#include "quant/combine_tree.h"

namespace waybill {
namespace {

constexpr int kMaxTowerWidth = 1 << 13;
constexpr int kMaxWidth = 1 << 17;
constexpr int kMaxPixels = 1 << 25;
constexpr int kMaxLayerIndex = 1 << 16;

using Pair = std::array<int, 2>;  // For the text experts, and for the image experts.

Pair ReadPair(const ConfigFile& file, std::string_view key, Pair fallback, int least, int most) {
  const std::vector<int> values = file.Ints(key);
  if (values.empty()) return fallback;
  if (values.size() > 2 || std::ranges::min(values) < least || std::ranges::max(values) > most) {
    file.Refuse(key, fmt::format("it must be one or two numbers from {} to {}", least, most));
  }
  return {values.front(), values.back()};
}

int Common(const ConfigFile& file, std::string_view key, Pair pair) {
  if (pair[0] != pair[1]) file.Refuse(key, "waybill needs the same for text and for images");
  return pair[0];
}

Pair ReadExpertWidths(const ConfigFile& text) {
  return ReadPair(text, "moe_intermediate_size", {1536, 512}, 1, kMaxWidth);
}

void Require(const ConfigFile& file, std::string_view key, int value) {
  if (file.Int(key, 0, kMaxWidth).value_or(value) == value) return;
  file.Refuse(key, fmt::format("waybill serves only {}", value));
}

void RefuseOtherTowers(const ConfigFile& file, const ConfigFile& tower) {
  Require(tower, "patch_size", kPatchSide);
  Require(tower, "in_channels", kChannels);
  for (const char* key : {"spatial_merge_size", "temporal_merge_size"}) Require(tower, key, 2);
  for (const char* key : {"spatial_conv_size", "temporal_conv_size"}) Require(file, key, 2);
  if (tower.String("hidden_act").value_or("quick_gelu") != "quick_gelu") {
    tower.Refuse("hidden_act", "waybill serves only quick_gelu");
  }
  if (!file.Bool("use_temporal_conv").value_or(true)) {
    file.Refuse("use_temporal_conv", "waybill serves only a resampler with its temporal stage");
  }
}

VisionShape ReadTower(const ConfigFile& tower) {
  const std::string_view width_key = tower.Has("embed_dim") ? "embed_dim" : "hidden_size";
  VisionShape vision = {
      .width = tower.Int(width_key, 4, kMaxTowerWidth).value_or(1280),
      .heads = tower.Int("num_heads", 1, kMaxTowerWidth).value_or(16),
      .mlp_width = tower.Int("intermediate_size", 1, kMaxWidth).value_or(5120),
      .norm_epsilon = static_cast<float>(tower.Number("rms_norm_eps", 0, 1).value_or(1e-6))};
  if (const auto ratio = tower.Number("mlp_ratio", 0.25, 16)) {
    vision.mlp_width = static_cast<int>(vision.width * *ratio);
  }
  if (vision.width % (4 * vision.heads) != 0) {
    tower.Refuse("num_heads",
                 fmt::format("each head needs a multiple of 4 of the {} elements", vision.width));
  }
  const ConfigFile rope = tower.Object("rope_parameters").value_or(tower);
  vision.frequencies =
      RopeFrequencies(rope.Number("rope_theta", 2, 1e15).value_or(10'000), vision.head_dim() / 2);
  return vision;
}

ImageTokens ReadTokens(const ConfigFile& file, int vocabulary) {
  const auto read = [&](std::string_view key, TokenId fallback) {
    const TokenId token = file.Int(key, 0, vocabulary - 1).value_or(fallback);
    if (token >= vocabulary) file.Refuse(key, "its default is beyond vocab_size, so set it");
    return token;
  };
  return {.placeholder = read(file.Has("im_patch_id") ? "im_patch_id" : "image_token_id", 100'295),
          .start = read("image_start_token_id", 101'304),
          .end = read("image_end_token_id", 101'305),
          .video_start = read("video_start_token_id", 101'306),
          .video_end = read("video_end_token_id", 101'307)};
}

PixelRange ReadPixelRange(const std::filesystem::path& folder) {
  std::optional<ConfigFile> file;
  if (const auto path = folder / "processor_config.json"; IsPresent(path)) {
    file = ConfigFile(path).Object("image_processor");
  }
  if (const auto path = folder / "preprocessor_config.json"; !file && IsPresent(path)) {
    file.emplace(path);
  }
  PixelRange range;
  if (!file) return range;
  const auto read = [&](std::string_view size_key, std::string_view key, int fallback) {
    const std::optional<ConfigFile> size = file->Object("size");
    if (size && size->Has(size_key)) return *size->Int(size_key, 1, kMaxPixels);
    return file->Int(key, 1, kMaxPixels).value_or(fallback);
  };
  return {read("shortest_edge", "min_pixels", range.least),
          read("longest_edge", "max_pixels", range.most)};
}

int ReadSpatialPairs(const ConfigFile& text, int pairs) {
  constexpr std::string_view kKey = "mrope_section";
  const ConfigFile holder = RopeHolderOf(text, kKey);
  std::vector<int> section = holder.Ints(kKey);
  if (section.empty()) {
    const int time = text.Int("freq_allocation", 0, pairs).value_or(20);
    section = {(pairs - time) / 2, (pairs - time) / 2, time};
  }
  if (section.size() != 3 || section[0] != section[1] || std::ranges::min(section) < 0 ||
      2 * int64_t{section[0]} + section[2] != pairs) {
    holder.Refuse(kKey, fmt::format("it must be [a, a, b] with a sum of {}, half a head", pairs));
  }
  return 2 * section[0];
}

}  // namespace

Family WithTextExperts(const ConfigFile& text, Family family, int layers) {
  MoeSettings& moe = family.moe;
  const auto settle = [&](Setting<int>& setting, int least, int most, auto normalize) {
    Pair pair = ReadPair(text, setting.key, {setting.fallback, setting.fallback}, least, most);
    for (int& value : pair) value = normalize(value);
    setting = {Common(text, setting.key, pair)};
  };
  settle(moe.experts, 1, kMaxExperts / 2, std::identity());
  settle(moe.first_layer, 0, kMaxLayerIndex, std::identity());
  settle(moe.last_layer, -1, kMaxLayerIndex,
         [&](int last) { return last < 0 ? layers - 1 : std::min(last, layers - 1); });
  moe.expert_width = {ReadExpertWidths(text)[0]};
  return family;
}

void AddVision(const std::filesystem::path& folder, const ConfigFile& file, const ConfigFile& text,
               ModelConfig& config) {
  const std::optional<ConfigFile> tower = file.Object("vision_config");
  if (!tower) file.Refuse("vision_config", "this type of model needs it");
  RefuseOtherTowers(file, *tower);
  config.tower_depth = tower->Int("depth", 1, 512).value_or(32);
  config.tied_head = file.Bool("tie_word_embeddings").value_or(config.tied_head);

  DecoderShape& shape = config.shape;
  shape.vision = ReadTower(*tower);
  shape.vision.tokens = ReadTokens(file, shape.vocabulary);
  shape.vision.pixels = ReadPixelRange(folder);
  shape.rope.spatial_pairs = ReadSpatialPairs(text, shape.head_dim / 2);
  if (shape.moe_layers == 0) return;
  shape.experts *= 2;
  shape.image_expert_width = ReadExpertWidths(text)[1];
}

}  // namespace waybill
