#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "scheduler/speculation.h"

namespace waybill {

enum class DeviceChoice : uint8_t { kAuto, kCuda, kCpu };

// Whether an update is written to a second copy of the weights, so that a failure leaves the first.
enum class WeightStaging : uint8_t {
  kAuto,     // If that fits at the time.
  kReserve,  // Likewise, and the cache leaves room for it.
  kOff,
};

// How ranks share the work. engine/ranks/ranks.h makes their engines.
struct ParallelOptions {
  int ranks = 1;
  bool expert_parallel = false;  // If not, they are replicas, and the next four are unused.
  bool two_stage = false;
  std::optional<int> ranks_per_node;  // By default, all.
  int max_dispatch_tokens = 1024;
  std::filesystem::path expert_placement;

  int local_ranks = 1;        // Consecutive ones that share this host's cores, memory and GPUs.
  bool loopback_only = true;  // Whether all are on this host.
};

// Messages call each field by its flag. What is left empty is chosen to suit the model and the
// device. Only the weights, the quantization and the back end have a say in a result's bits.
struct EngineOptions {
  std::filesystem::path model;  // A local folder.
  DeviceChoice device = DeviceChoice::kAuto;
  std::string quantization;    // As ParseQuantization() takes it.
  int quant_group_size = 0;    // Likewise.
  bool dummy_weights = false;  // --load-format dummy: the folder needs only config.json.

  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;  // Rows of one step.
  std::optional<int64_t> max_total_tokens;    // Positions in the cache's pool.
  double gpu_memory_utilization = 0.9;        // The share of the GPU's memory to fill.
  WeightStaging weight_staging = WeightStaging::kAuto;
  int max_logprobs = 1024;
  int max_queued_requests = 65536;

  SpeculationOptions speculation;
  std::filesystem::path draft_model;  // A folder with the draft layer, if `model` lacks it.
  ParallelOptions parallel;
  bool prefix_caching = true;
  bool graphs = true;       // CUDA only.
  int threads = 0;          // CPU only; 0 for all that the process may use.
  std::string simd_target;  // CPU only; empty for the best.

  // Of the seeds that are drawn for requests without one. If empty, they differ at every start.
  std::optional<uint64_t> seed;
  bool record_routes = false;     // Lets requests ask for traces. Refused for a dense model.
  bool record_positions = false;  // In place of experts, to check that rows line up with tokens.
  bool fp8_cache = false;
  bool int8_head = false;
};

}  // namespace waybill
