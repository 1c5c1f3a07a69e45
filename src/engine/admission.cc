#include "engine/admission.h"

#include <fmt/format.h>

#include <random>
#include <utility>

#include "base/hash.h"
#include "image/resize.h"

namespace waybill {
namespace {

// Ranks with ports of their own share --seed, and must not draw the same seeds from it.
constexpr uint64_t kSeedsOfOneRank = uint64_t{1} << 48;

uint64_t RandomSeed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

Admission::Admission(const EngineInfo& info)
    : rules_{.vocabulary = info.shape.vocabulary,
             .context = info.max_model_len,
             .max_logprobs = info.options.max_logprobs,
             .eos_tokens = info.eos_tokens,
             .has_tokenizer = info.tokenizer != nullptr,
             .records_routes = info.options.record_routes,
             .image_tokens = info.shape.vision.tokens,
             .image_cells = info.shape.vision ? MostCells(info.shape.vision.pixels) : 0},
      queue_size_(info.options.max_queued_requests),
      seed_(info.options.seed.value_or(RandomSeed())),
      seeds_drawn_(info.rank * kSeedsOfOneRank) {}

CheckedRequest Admission::Check(Request request) {
  return CheckRequest(std::move(request), rules_, DeriveKey(seed_, seeds_drawn_++));
}

void Admission::CheckRoom(size_t waiting, size_t arriving) const {
  if (waiting + arriving <= queue_size_) return;
  throw QueueFullError(fmt::format("{} requests are waiting and the queue holds {}; retry later",
                                   waiting, queue_size_));
}

}  // namespace waybill
