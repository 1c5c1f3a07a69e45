// `waybill quantize` and `waybill inspect`. Both throw Error.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

#include "engine/options.h"

namespace waybill {

struct QuantizeFlags {
  std::string output;
  uint64_t shard_bytes = 4'000'000'000;
};

void Quantize(const EngineOptions& options, const QuantizeFlags& flags, std::ostream& out);

// Reads only the model's config, and needs no GPU to tell what one would hold.
void Inspect(const EngineOptions& options, std::ostream& out);

}  // namespace waybill
