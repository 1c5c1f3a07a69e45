// Which ranks hold which experts, and the tables that tell a back end where to send each row.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "device/blocks.h"

namespace waybill {

constexpr int kMaxRanks = 1024;

// The same on every rank.
struct Topology {
  int ranks = 1;
  int ranks_per_node = 1;
  int stages = 1;       // 1 or 2.
  int capacity = 1024;  // The most rows that one rank sends in a round.
};

// For each rank, the experts that it holds, rising. An expert's place in the list is its slot.
// Every rank holds some, and every expert is somewhere.
using LayerPlacement = std::vector<std::vector<ExpertId>>;
// For each MoE layer, then for the model's draft layer if it has one.
using Placement = std::vector<LayerPlacement>;

// 2^k ranks take the combine tree's subtrees at depth k, so each rank and each node returns one row
// for a token. Other counts take even blocks. Text experts and image experts are each spread over
// all ranks. Throws ConfigError if there are too few experts.
Placement DefaultPlacement(const DecoderShape& model, int ranks);

// Reads {"layers": [layer][rank][expert]}. The draft layer's entry is optional, and ignored for a
// model without one. Throws FileError.
Placement ReadPlacement(const std::filesystem::path& file, const DecoderShape& model, int ranks);

// What `rank` puts in DecoderShape::exchange. Of an expert's copies each source uses one: its own,
// or else one in its node, or else any. Throws ConfigError if the topology makes no sense.
ExchangeShape MakeExchangeShape(const DecoderShape& model, const Placement& placement,
                                const Topology& topology, int rank);

// The same, from a placement file or, if its path is empty, the default.
ExchangeShape PlanExchange(const DecoderShape& model, const std::filesystem::path& placement_file,
                           const Topology& topology, int rank);

// Of the topology and the placement: equal on ranks that can work together.
uint64_t HashExchange(const ExchangeShape& exchange);

}  // namespace waybill
