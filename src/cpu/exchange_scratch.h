#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "device/arena_layout.h"
#include "device/blocks.h"
#include "device/step.h"

namespace waybill::cpu {

// The most rows that this rank's experts meet at once, and the most choices of them among those.
size_t ServedRows(const DecoderShape& shape, const StepLimits& limits);
size_t ServedChoices(const DecoderShape& shape, const StepLimits& limits);

// A slab for each member of a team.
struct Slabs {
  std::byte* start = nullptr;
  size_t bytes = 0;  // Of each.

  std::byte* operator[](int member) const { return start + member * bytes; }
};

// A record, and where the sums for it go.
struct Parcel {
  const std::byte* record;
  Bf16* reply;
};

// What the exchange writes, sized so that no routing can overflow it. Empty on one rank.
struct ExchangeScratch {
  ExchangeScratch(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& layout);

  struct Stage {
    int capacity = 0;  // The most records in a slab.
    Slabs records_out, records_in, replies_out, replies_in;
    int32_t* places = nullptr;  // [parcel][top_k]: where in its slab each choice's record went.
  };

  std::array<Stage, 2> stages;
  std::array<Parcel*, 3> parcels = {};  // Before each stage, and after the last.
  std::byte* own_records = nullptr;
  Bf16* sums = nullptr;  // [row of the step][hidden]

  std::byte* served_inputs = nullptr;
  ExpertId* served_choices = nullptr;
  float* served_weights = nullptr;
};

}  // namespace waybill::cpu
