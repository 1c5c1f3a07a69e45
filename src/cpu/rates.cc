#include "cpu/rates.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "cpu/choices.h"
#include "cpu/mapped_arena.h"
#include "cpu/thread_pool.h"

namespace waybill::cpu {
namespace {

constexpr size_t kMemoryBytes = size_t{512} << 20;  // Far beyond any cache.
constexpr size_t kPieceBytes = size_t{2} << 20;
constexpr int kTries = 6;

// The best rate at which the pool does `tasks` of work(task), which returns how much it did.
double BestRate(ThreadPool& pool, int tasks, const auto& work) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::atomic<size_t> done = 0;
    const auto start = Clock::now();
    pool.For(tasks, [&](int task, int /*thread*/) { done += work(task); });
    const std::chrono::duration<double> time = Clock::now() - start;
    best = std::max(best, static_cast<double>(done) / time.count());
  }
  return best;
}

double ReadRate(const Kernels& kernels, ThreadPool& pool) {
  const MappedArena arena(ArenaTag::kWeights, kMemoryBytes);
  constexpr int kPieces = kMemoryBytes / kPieceBytes;
  // Unwritten pages are all one page.
  pool.For(kPieces, [&](int piece, int /*thread*/) {
    std::memset(arena.data() + piece * kPieceBytes, 1, kPieceBytes);
  });
  // Some processors have more reads under way when they follow several streams.
  double best = 0;
  for (const int streams : {1, 4}) {
    const auto read = [&](int piece) {
      kernels.probe_memory({arena.data() + piece * kPieceBytes, kPieceBytes}, streams);
      return kPieceBytes;
    };
    best = std::max(best, BestRate(pool, kPieces, read));
  }
  return best;
}

}  // namespace

Rates MeasureRates(const Options& options) {
  const Kernels kernels = ChooseKernels(options);
  ThreadPool pool(ChooseThreads(options));
  const auto operations = [&](Format weights) {
    return 2 * BestRate(pool, 64 * pool.threads(),
                        [&](int /*task*/) { return kernels.probe_arithmetic(weights); });
  };
  Rates rates = {.float_operations = operations(Format::kF32),
                 .int8_operations = operations(Format::kInt8),
                 .int4_operations = operations(Format::kInt4)};
  rates.read_bytes = ReadRate(kernels, pool);  // Last, as it is the quickest to drift.
  return rates;
}

}  // namespace waybill::cpu
