#include "cuda/exchange/exchange.h"

#include <algorithm>

namespace waybill::cuda {
namespace {

int ReplyBytes(const DecoderShape& shape) { return RoundUp(shape.hidden * 2, 16); }

// The ranks whose tokens one slab of a stage can hold.
int Sources(const ExchangeShape& shape, int stage) { return stage == 0 ? 1 : shape.TeamSize(0); }

// Both directions of one hop.
std::array<Slabs, 2> TakeSlabs(const ExchangeShape& shape, int stage, size_t slot_bytes,
                               ArenaLayout& arena) {
  const size_t stride = RoundUp(
      sizeof(SlabHeader) + Product(shape.capacity, Sources(shape, stage)) * slot_bytes, 256);
  const int members = shape.TeamSize(stage);
  const Slabs in = {arena.TakeBytes(members * stride), stride, members};
  Slabs out = {arena.TakeBytes(members * stride), stride, members};
  for (int member = 0; member < members; ++member) {
    if (shape.TeamMember(stage, member) == shape.rank) out.own = member;
  }
  if (in.first != nullptr) out.own_slab = in.Of(out.own);
  return {out, in};
}

Runs RunsIn(const Slabs& slabs, int slots, int item_bytes) {
  return {slabs.first + sizeof(SlabHeader), slabs.stride, slots, item_bytes};
}

}  // namespace

ExchangeScratch LayOutExchange(const DecoderShape& decoder, int rows, ArenaLayout& arena) {
  const ExchangeShape& shape = decoder.exchange;
  ExchangeScratch scratch;
  if (shape.ranks == 1) return scratch;
  const RecordLayout record(decoder.hidden, decoder.top_k, decoder.quantization.experts);
  for (int stage = 0; stage < shape.stages; ++stage) {
    const auto records = TakeSlabs(shape, stage, record.bytes, arena);
    const auto replies =
        TakeSlabs(shape, stage, Product(shape.Replies(stage), ReplyBytes(decoder)), arena);
    scratch.stages[stage] = {
        records[0], records[1], replies[0], replies[1],
        arena.Take<int>(Product(shape.capacity, Sources(shape, stage), decoder.top_k))};
  }
  scratch.homes = arena.Take<ExpertHome>(shape.homes.size());
  scratch.sums = arena.TakeBytes(sizeof(SlabHeader) +
                                 Product(rows, PaddedWidth(decoder.hidden), sizeof(Bf16)));
  return scratch;
}

int MostArrivals(const ExchangeShape& shape) { return shape.ranks * shape.capacity; }

Exchange::Exchange(const DecoderShape& shape, const ExchangeScratch& scratch, Wire* wire,
                   int* out_of_step, cudaStream_t stream)
    : decoder_(shape),
      shape_(shape.exchange),
      scratch_(scratch),
      wire_(wire),
      out_of_step_(out_of_step),
      stream_(stream) {}

int Exchange::Rounds(const Layer& layer) const {
  return CeilDiv(std::ranges::max(layer.rows), shape_.capacity);
}

// In the second stage a rank passes on what its whole rail sent.
int Exchange::SentSlots(const Layer& layer, int round, int stage, int rank) const {
  const int step = stage == 0 ? shape_.ranks : shape_.ranks_per_node;
  int slots = 0;
  for (int source = rank % step; source < shape_.ranks; source += step) {
    slots += std::clamp(layer.rows[source] - round * shape_.capacity, 0, shape_.capacity);
  }
  return slots;
}

// Kernels give every slab of a stage the most slots that any could need.
int Exchange::SlabSlots(const Layer& layer, int round, int stage) const {
  const int most = std::ranges::max(layer.rows) - round * shape_.capacity;
  return std::min(most, shape_.capacity) * Sources(shape_, stage);
}

int Exchange::Arrivals(const Layer& layer, int round) const {
  return shape_.ranks * SlabSlots(layer, round, 0);
}

int Exchange::Tokens(const Layer& layer, int round) const {
  int tokens = 0;
  for (int rank = 0; rank < shape_.ranks; ++rank) tokens += SentSlots(layer, round, 0, rank);
  return tokens;
}

Inbox Exchange::InboxOf(const Layer& layer, int round, int stage) const {
  Inbox inbox = {.stage = stage, .records = layer.own};
  Runs& runs = inbox.records.runs;
  if (stage != kOwnRecords) {
    runs =
        RunsIn(scratch_.stages[stage].records_in, SlabSlots(layer, round, stage), runs.item_bytes);
    inbox.size = runs.slots * shape_.TeamSize(stage);
    return inbox;
  }
  // A round without rows still has a kernel to follow its last hop, which finds an empty slot.
  inbox.first_row = round * shape_.capacity;
  const int room = layer.own_rows - inbox.first_row;
  if (room > 0) runs.first += Product(inbox.first_row, runs.item_bytes);
  inbox.size = runs.slots = std::clamp(room, 1, SlabSlots(layer, round, 0));
  return inbox;
}

Round Exchange::RoundOf(const Layer& layer) const {
  return {.counts = layer.counts,
          .visit = visit_,
          .rank = shape_.rank,
          .ranks = shape_.ranks,
          .ranks_per_node = shape_.ranks_per_node,
          .stages = shape_.stages,
          .experts = decoder_.experts,
          .homes = scratch_.homes + Product(layer.index, shape_.ranks, decoder_.experts),
          .out_of_step = out_of_step_};
}

void Exchange::Hop(const Layer& layer, int round, int stage, bool replies) {
  const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
  const Slabs& out = replies ? slabs.replies_out : slabs.records_out;
  const Slabs& in = replies ? slabs.replies_in : slabs.records_in;
  const int slot_bytes =
      replies ? shape_.Replies(stage) * ReplyBytes(decoder_) : layer.own.layout.bytes;
  const auto bytes_for = [&](int sender) {
    return sizeof(SlabHeader) + Product(SentSlots(layer, round, stage, sender), slot_bytes);
  };
  transfers_.clear();
  for (int member = 0; member < out.members; ++member) {
    if (member == out.own) continue;
    const int peer = shape_.TeamMember(stage, member);
    transfers_.push_back({peer,
                          {out.Of(member), bytes_for(replies ? peer : shape_.rank)},
                          {in.Of(member), bytes_for(replies ? shape_.rank : peer)}});
    sent_bytes_[stage] += std::ssize(transfers_.back().send);
  }
  if (!transfers_.empty()) wire_->Hop(transfers_, stream_);
}

void Exchange::Dispatch(const Layer& layer, int round, const ExpertRows& rows) {
  const auto& [first, second] = scratch_.stages;
  const Round shared = RoundOf(layer);
  OpenRound(shared, {first.records_out, first.replies_out, second.records_out, second.replies_out},
            {rows.counts, static_cast<size_t>(layer.matrices)}, stream_);
  for (int stage = 0; stage < shape_.stages; ++stage) {
    const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
    Forward(shared, InboxOf(layer, round, stage - 1), slabs.records_out,
            SlabSlots(layer, round, stage), shape_.Replies(stage), slabs.places, stream_);
    Hop(layer, round, stage, /*replies=*/false);
  }
  const Inbox arrived = InboxOf(layer, round, shape_.stages - 1);
  CountArrivals(shared, arrived, rows, stream_);
  PlaceRows(arrived.records, arrived.size, rows, stream_);
}

void Exchange::Combine(const Layer& layer, int round, const ExpertRows& rows, Bf16* outputs) {
  const int row_bytes = ReplyBytes(decoder_);
  const int padded_bytes = PaddedWidth(decoder_.hidden) * 2;
  PreSumArguments sum = {
      .round = RoundOf(layer),
      .places = rows.places,
      .rows = {reinterpret_cast<std::byte*>(outputs), static_cast<size_t>(padded_bytes)},
      .row_bytes = row_bytes};
  for (int stage = shape_.stages - 1; stage >= 0; --stage) {
    const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
    sum.inbox = InboxOf(layer, round, stage);
    sum.out = slabs.replies_out;
    sum.out_slot_bytes = shape_.Replies(stage) * row_bytes;
    PreSum(sum, stream_);
    Hop(layer, round, stage, /*replies=*/true);
    sum.places = slabs.places;
    sum.arrived = slabs.replies_in;
    sum.rows =
        RunsIn(sum.arrived, SlabSlots(layer, round, stage) * shape_.Replies(stage), row_bytes);
  }
  sum.inbox = InboxOf(layer, round, kOwnRecords);
  sum.out = {scratch_.sums + Product(sum.inbox.first_row, padded_bytes)};
  sum.out_slot_bytes = padded_bytes;
  PreSum(sum, stream_);
  ++visit_;
}

void Exchange::WarmUp() {
  for (const int rows : {1, shape_.capacity}) {
    const std::vector<int> each(shape_.ranks, rows);
    for (int stage = 0; stage < shape_.stages; ++stage) {
      Hop({.rows = each}, /*round=*/0, stage, /*replies=*/true);
    }
  }
  wire_->Synchronize(stream_);
}

}  // namespace waybill::cuda
