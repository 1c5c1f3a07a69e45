#include "cpu/exchange_scratch.h"

#include <algorithm>

#include "cpu/packed_matrix.h"

namespace waybill::cpu {

size_t ServedRows(const DecoderShape& shape, const StepLimits& limits) {
  const ExchangeShape& exchange = shape.exchange;
  return exchange.ranks > 1 ? Product(exchange.ranks, exchange.capacity) : limits.rows;
}

size_t ServedChoices(const DecoderShape& shape, const StepLimits& limits) {
  const int held = shape.exchange.ranks > 1 ? shape.exchange.held_experts : shape.experts;
  return ServedRows(shape, limits) * std::min(shape.top_k, held);
}

ExchangeScratch::ExchangeScratch(const DecoderShape& shape, const StepLimits& limits,
                                 ArenaLayout& layout) {
  const ExchangeShape& exchange = shape.exchange;
  if (exchange.ranks == 1) return;
  const size_t record_bytes =
      RecordLayout(shape.hidden, shape.top_k, shape.quantization.experts).bytes;

  int count = exchange.capacity;
  own_records = layout.TakeBytes(count * record_bytes);
  parcels[0] = layout.Take<Parcel>(count);
  for (int stage = 0; stage < exchange.stages; ++stage) {
    const int members = exchange.TeamSize(stage);
    const auto take = [&](size_t slot_bytes) {
      const size_t bytes = RoundUp(sizeof(SlabHeader) + count * slot_bytes, alignof(SlabHeader));
      return Slabs{layout.TakeBytes(members * bytes), bytes};
    };
    const size_t reply_bytes = Product(exchange.Replies(stage), shape.hidden, sizeof(Bf16));
    stages[stage] = {.capacity = count,
                     .records_out = take(record_bytes),
                     .records_in = take(record_bytes),
                     .replies_out = take(reply_bytes),
                     .replies_in = take(reply_bytes),
                     .places = layout.Take<int32_t>(Product(count, shape.top_k))};
    count *= members;
    parcels[stage + 1] = layout.Take<Parcel>(count);
  }
  sums = layout.Take<Bf16>(Product(limits.rows, shape.hidden));

  served_inputs = layout.TakeBytes(count * MaxRowBytes(shape.hidden));
  served_choices = layout.Take<ExpertId>(Product(count, shape.top_k));
  served_weights = layout.Take<float>(Product(count, shape.top_k));
}

}  // namespace waybill::cpu
