// What a trace of ERNIE-4.5-21B-A3B's shape costs the step thread. Read the Time column of the
// first case and the CPU column of the second: both are that thread's CPU time.
#include <benchmark/benchmark.h>

#include <ctime>
#include <memory>
#include <vector>

#include "scheduler/sequence.h"

namespace waybill {
namespace {

constexpr int kMoeLayers = 27;
constexpr int kTopK = 6;
constexpr int kTokens = 32768;

double ThreadSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// All that the step thread does for a trace when its sequence ends: it makes the last update, and
// drops the sequence. The update is then moved to another thread. Each sequence is recorded anew,
// 10 MB of it, so its blocks are as cold as in a server.
void HandOverAFinishedTrace(benchmark::State& state) {
  const std::vector<ExpertId> row(size_t{kMoeLayers} * kTopK);
  ScheduledJob job;
  job.request.prompt.resize(kTokens);
  job.request.logprobs.prompt_start = kTokens;
  job.request.trace = true;
  const SpeculationOptions speculation;
  for ([[maybe_unused]] auto iteration : state) {
    auto sequence =
        std::make_unique<Sequence>(job, 0, RouteRecord(kMoeLayers, kTopK), kTokens, speculation);
    for (int position = 0; position < kTokens; ++position) sequence->routes().Record(position, row);
    sequence->FinishWithoutOutput();

    const double start = ThreadSeconds();
    const Update update = sequence->TakeUpdate();
    sequence.reset();
    state.SetIterationTime(ThreadSeconds() - start);
    if (update.trace.value().rows() != kTokens - 1) state.SkipWithError("the trace is not whole");
  }
}
BENCHMARK(HandOverAFinishedTrace)->UseManualTime()->Iterations(200)->Unit(benchmark::kMicrosecond);

// What it does for each token before then.
void RecordOneToken(benchmark::State& state) {
  const std::vector<ExpertId> row(size_t{kMoeLayers} * kTopK);
  while (state.KeepRunningBatch(kTokens)) {
    RouteRecord routes(kMoeLayers, kTopK);
    for (int position = 0; position < kTokens; ++position) routes.Record(position, row);
    benchmark::DoNotOptimize(routes);
  }
}
BENCHMARK(RecordOneToken);

}  // namespace
}  // namespace waybill
