#include "model/rope_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>

namespace waybill {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kLeastFactor = 1e-6;
constexpr double kMostFactor = 1e6;

int ReadRotaryWidth(const ConfigFile& file, const Setting<double>& fraction, int head_dim) {
  const ConfigFile holder = RopeHolderOf(file, fraction.key);
  const int width = head_dim * holder.Number(fraction.key, 0, 1).value_or(fraction.fallback);
  if (width > 0 && width % 2 == 0) return width;
  holder.Refuse(fraction.key.empty() ? "head_dim" : fraction.key,
                fmt::format("RoPE would turn {} of a head's {} elements, but needs whole pairs",
                            width, head_dim));
}

// Slows a frequency by `factor` where `share` is 1 or more, and not at all where it is 0 or less.
float Stretch(float frequency, double factor, double share) {
  return std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0));
}

double RequiredFactor(const ConfigFile& scaling, std::string_view key) {
  const std::optional<double> factor = scaling.Number(key, kLeastFactor, kMostFactor);
  if (!factor) scaling.Refuse(key, "this type of RoPE needs it");
  return *factor;
}

double OriginalLength(const ConfigFile& file, const ConfigFile& scaling, int context_length) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return (file.Has(kKey) ? file : scaling).Int(kKey, 1, kMaxContextLength).value_or(context_length);
}

double YarnMagnitude(const ConfigFile& scaling, double factor) {
  if (const auto given = scaling.Number("attention_factor", kLeastFactor, kMostFactor)) {
    return *given;
  }
  const auto growth = [&](double rate) { return 1 + 0.1 * rate * std::log(std::max(factor, 1.0)); };
  const double rate = scaling.Number("mscale", 0, kMostFactor).value_or(0);
  const double all_dim_rate = scaling.Number("mscale_all_dim", 0, kMostFactor).value_or(0);
  return rate > 0 && all_dim_rate > 0 ? growth(rate) / growth(all_dim_rate) : growth(1);
}

void ApplyYarn(const ConfigFile& scaling, double theta, double original, RopeConfig& config) {
  const double factor = scaling.Number("factor", kLeastFactor, kMostFactor)
                            .value_or(config.context_length / original);
  std::vector<float>& frequencies = config.rope.frequencies;
  const double pairs = frequencies.size();
  // The pair that turns so many times within the original length.
  const auto pair_of = [&](std::string_view key, double default_turns) {
    const double turns = scaling.Number(key, kLeastFactor, kMostFactor).value_or(default_turns);
    return pairs * std::log(original / (turns * kTurn)) / std::log(theta);
  };
  const bool truncate = scaling.Bool("truncate").value_or(true);
  const double fast = pair_of("beta_fast", 32);
  const double slow = pair_of("beta_slow", 1);
  const double low = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  const double ramp = high == low ? 0.001 : high - low;
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = Stretch(frequencies[i], factor, (i - low) / ramp);
  }
  config.rope.magnitude = YarnMagnitude(scaling, factor);
  config.context_length =
      std::clamp<double>(std::round(original * factor), config.context_length, kMaxContextLength);
}

void ApplyLlama3(const ConfigFile& scaling, double original, Rope& rope) {
  const double factor = RequiredFactor(scaling, "factor");
  const double few_turns = RequiredFactor(scaling, "low_freq_factor");
  const double many_turns = RequiredFactor(scaling, "high_freq_factor");
  if (many_turns < few_turns) {
    scaling.Refuse("high_freq_factor", "it must be at least low_freq_factor");
  }
  const double ramp = std::max(many_turns - few_turns, kLeastFactor);
  for (float& frequency : rope.frequencies) {
    frequency = Stretch(frequency, factor, (many_turns - original * frequency / kTurn) / ramp);
  }
}

}  // namespace

ConfigFile RopeHolderOf(const ConfigFile& file, std::string_view key) {
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const std::optional<ConfigFile> inner = file.Object(name);
    if (inner && inner->Has(key)) return *inner;
  }
  return file;
}

// Rounded to fp32 where `transformers` rounds, since a long context magnifies the last bit.
std::vector<float> RopeFrequencies(double theta, int width) {
  std::vector<float> frequencies;
  for (int i = 0; i < width; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(width);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

RopeConfig ReadRopeConfig(const ConfigFile& file, const Family& family, int head_dim) {
  const double theta = RopeHolderOf(file, "rope_theta")
                           .Number("rope_theta", 2, 1e15)
                           .value_or(family.defaults.rope_theta);
  const int length = file.Int("max_position_embeddings", 2, std::numeric_limits<int>::max())
                         .value_or(family.defaults.context_length);
  RopeConfig config = {
      .rope = {RopeFrequencies(theta, ReadRotaryWidth(file, family.rotary_fraction, head_dim)),
               family.interleaved_rope},
      .context_length = std::min(length, kMaxContextLength)};

  std::optional<ConfigFile> scaling = file.Object("rope_scaling");
  if (!scaling) scaling = file.Object("rope_parameters");
  if (!scaling) return config;
  const std::string_view type_key = scaling->Has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling->String(type_key).value_or("default");
  const double original = OriginalLength(file, *scaling, config.context_length);
  if (type == "yarn") {
    ApplyYarn(*scaling, theta, original, config);
  } else if (type == "llama3") {
    ApplyLlama3(*scaling, original, config.rope);
  } else if (type != "default") {
    scaling->Refuse(type_key, "waybill serves the RoPE types default, yarn and llama3");
  }
  return config;
}

}  // namespace waybill
