#include "cli/foreign_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"

namespace waybill {
namespace {

constexpr std::string_view kNoSplitSums =
    "splitting sums would change their bits; use 1, and spread the model over N GPUs with "
    "--data-parallel-size N --enable-expert-parallel";
constexpr std::string_view kGpusByEnvironment = "choose GPUs with CUDA_VISIBLE_DEVICES";

constexpr auto kFlags = std::to_array<ForeignFlag>({
    // What these ask for always holds, or concerns the other servers' insides.
    {.names = "--enable-logprob,--trust-remote-code,--enable-chunked-prefill"},
    {.names = "--lm-head-fp32,--enable-fp32-lm-head,--moe-gate-fp32"},
    {.names = "--enable-dp-attention,--enable-auto-tool-choice"},
    {.names = "--dynamic-load-weight,--enable-sleep-mode"},
    {.names = "--engine-worker-queue-port,--cache-queue-port", .takes_value = true},
    {"--load-choices", true, "use default or default_v1", {"default", "default_v1"}},

    {"--tensor-parallel-size,--tp-size,--tp,-tp", true, kNoSplitSums, {"1"}},
    {"--speculative-eagle-topk", true, "drafts form a chain, not a tree; use 1", {"1"}},
    {"--pipeline-parallel-size,--pp-size", true, "every rank runs every layer; use 1", {"1"}},
    {"--base-gpu-id", true, kGpusByEnvironment, {"0"}},
    {"--gpu-id-step", true, kGpusByEnvironment, {"1"}},
});

}  // namespace

std::span<const ForeignFlag> ForeignFlags() { return kFlags; }

void CheckForeignFlag(const ForeignFlag& flag, std::string_view value) {
  if (flag.refusal.empty()) return;
  if (!value.empty() && std::ranges::count(flag.neutral_values, value) > 0) return;
  std::string names = flag.names;
  std::ranges::replace(names, ',', '/');
  throw ConfigError(fmt::format("{}{}{} is not supported: {}", names, value.empty() ? "" : " ",
                                value, flag.refusal));
}

bool ParseGraphConfig(std::string_view json) {
  const auto config =
      ParseJsonFlag("--graph-optimization-config", json, R"({"use_cudagraph": false})");
  const auto graphs = config.find("use_cudagraph");
  if (graphs == config.end()) return true;
  if (graphs->is_boolean()) return graphs->get<bool>();
  throw ConfigError("--graph-optimization-config's use_cudagraph must be true or false");
}

}  // namespace waybill
