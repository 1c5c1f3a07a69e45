// `waybill bench`. docs/benchmarks.md gives each method. Every command throws Error.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"

namespace waybill {

struct StepBenchOptions {
  std::vector<int> batches = {1, 32, 256};  // A 0 here, or in `prefills`, is no case.
  std::vector<int> prefills = {8192};
  int context = 2048;  // Of each decoding sequence, with its new tokens.
  int drafts = 0;
  int group_size = 1;
  int shared_tokens = 0;  // That a group's sequences begin with.
  float top_p = 1;
};

struct ExpertsBenchOptions {
  std::vector<int> tokens = {1, 8, 32, 128, 256, 2048, 8192};
  bool with_shared = false;
};

struct ServeBenchOptions {
  std::string url;
  std::string api_key;
  int groups = 128;
  int group_size = 8;
  int concurrency = 256;
  int prompt_tokens = 1024;
  int vocabulary = 10000;  // Prompts are drawn from the ids below it.
  int median_tokens = 512;
  int max_tokens = 4096;
  double spread = 1;  // The deviation of an output length's logarithm.
  uint64_t seed = 0;
};

// Counts must be positive, unless their default or comment allows 0.
struct BenchOptions {
  bool json = false;
  int repeats = 21;
  std::optional<int> layers;  // Cuts the model's depth.
  StepBenchOptions step;
  ExpertsBenchOptions experts;
  ServeBenchOptions serve;
};

// Of `engine`, these two take the model's folder, the quantization and the choice of device.
void BenchStep(const BenchOptions& options, const EngineOptions& engine, std::ostream& out);
void BenchExperts(const BenchOptions& options, const EngineOptions& engine, std::ostream& out);

void BenchServe(const BenchOptions& options, std::ostream& out);

}  // namespace waybill
