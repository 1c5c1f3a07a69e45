#include "cpu/exchange.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/errors.h"

namespace waybill::cpu {
namespace {

template <class T>
T* At(std::byte* bytes, size_t offset) {
  return reinterpret_cast<T*>(bytes + offset);
}

template <class T>
const T* At(const std::byte* bytes, size_t offset) {
  return reinterpret_cast<const T*>(bytes + offset);
}

SlabHeader& HeaderOf(std::byte* slab) { return *At<SlabHeader>(slab, 0); }

size_t SlotOffset(int slot, size_t slot_bytes) { return sizeof(SlabHeader) + slot * slot_bytes; }

// A token's choices by rising id, so that those of one subtree are neighbours.
std::array<int, kMaxTopK> ByRisingId(const ExpertId* ids, int top_k) {
  std::array<int, kMaxTopK> order = {};
  for (int choice = 0; choice < top_k; ++choice) {
    order[std::count_if(ids, ids + top_k, [&](ExpertId id) { return id < ids[choice]; })] = choice;
  }
  return order;
}

}  // namespace

Exchange::Exchange(const DecoderShape& shape, const ExchangeScratch& scratch,
                   const Kernels& kernels, ThreadPool& pool)
    : model_(shape),
      shape_(shape.exchange),
      record_(shape.hidden, shape.top_k, shape.quantization.experts),
      scratch_(scratch),
      kernels_(kernels),
      pool_(pool) {
  transfers_.reserve(shape_.ranks);
}

void Exchange::Connect(Transport& transport) {
  transport_ = &transport;
  if (disconnected_) transport.Stop();
}

void Exchange::Disconnect() {
  disconnected_ = true;
  if (Transport* transport = transport_) transport->Stop();
}

void Exchange::BeginStep() {
  round_ = {.step = round_.step + 1};
  sent_bytes_ = {};
}

RoutedRows Exchange::Dispatch(const MoeBlock& block, const RoutedRows& own, int first) {
  const int layer = block.moe_layer == kUnrecorded ? model_.moe_layers : block.moe_layer;
  homes_ = &shape_.homes[Product(layer, shape_.ranks, model_.experts)];
  const PackedMatrix matrix(block.gate_up);
  PackOwn(matrix, own, first);
  for (int stage = 0; stage < shape_.stages; ++stage) {
    Scatter(stage);
    Hop(stage, Leg::kRecords);
    Gather(stage);
  }
  return Unpack(matrix);
}

void Exchange::Return(const int32_t* slots, const float* outputs) {
  const int top_k = model_.top_k;
  pool_.For(parcel_counts_[shape_.stages], [&](int row, int /*thread*/) {
    const Parcel& parcel = scratch_.parcels[shape_.stages][row];
    const Choices choices = ChoicesOf(parcel);
    const auto order = ByRisingId(choices.ids, top_k);
    Terms terms;
    for (const int choice : std::span(order).first(top_k)) {
      if (choices[choice].rank != shape_.rank) continue;
      terms.Add(choices.ids[choice], outputs + Product(slots[row * top_k + choice], model_.hidden));
    }
    PreSum(shape_.stages, parcel, terms);
  });
  for (int stage = shape_.stages - 1; stage >= 0; --stage) {
    Hop(stage, Leg::kReplies);
    pool_.For(parcel_counts_[stage], [&](int parcel, int /*thread*/) {
      PreSum(stage, scratch_.parcels[stage][parcel], Replies(stage, parcel));
    });
  }
  ++round_.visit;
}

void Exchange::PackOwn(const PackedMatrix& matrix, const RoutedRows& own, int first) {
  const int top_k = model_.top_k;
  parcel_counts_[0] = std::clamp(own.count - first, 0, shape_.capacity);
  pool_.For(parcel_counts_[0], [&](int i, int /*thread*/) {
    const int row = first + i;
    std::byte* record = scratch_.own_records + Product(i, record_.bytes);
    kernels_.encode_row(own.inputs + row * matrix.row_bytes(), matrix, record,
                        At<float>(record, record_.scales));
    std::copy_n(own.weights + Product(row, top_k), top_k, At<float>(record, record_.weights));
    std::copy_n(own.Choices(row), top_k, At<ExpertId>(record, record_.experts));
    *At<uint16_t>(record, record_.source) = shape_.rank;
    scratch_.parcels[0][i] = {record, scratch_.sums + Product(row, model_.hidden)};
  });
}

void Exchange::Scatter(int stage) {
  const Slabs& slabs = scratch_.stages[stage].records_out;
  for (int member = 0; member < shape_.TeamSize(stage); ++member) HeaderOf(slabs[member]) = round_;
  for (int i = 0; i < parcel_counts_[stage]; ++i) {
    const Parcel& parcel = scratch_.parcels[stage][i];
    const Choices choices = ChoicesOf(parcel);
    std::array<int, kMaxTopK> members;
    for (int choice = 0; choice < model_.top_k; ++choice) {
      const int member = members[choice] = MemberFor(stage, choices[choice]);
      if (member < 0) continue;
      int32_t& count = HeaderOf(slabs[member]).count;
      if (std::count(members.begin(), members.begin() + choice, member) == 0) {
        std::memcpy(slabs[member] + SlotOffset(count++, record_.bytes), parcel.record,
                    record_.bytes);
      }
      scratch_.stages[stage].places[i * model_.top_k + choice] = count - 1;
    }
  }
}

void Exchange::Gather(int stage) {
  int& count = parcel_counts_[stage + 1] = 0;
  for (int member = 0; member < shape_.TeamSize(stage); ++member) {
    std::byte* records = Incoming(stage, Leg::kRecords, member);
    std::byte* replies = scratch_.stages[stage].replies_out[member];
    HeaderOf(replies) = HeaderOf(records);
    for (int slot = 0; slot < HeaderOf(records).count; ++slot) {
      const std::byte* record = records + SlotOffset(slot, record_.bytes);
      CheckRecord(record, shape_.TeamMember(stage, member));
      scratch_.parcels[stage + 1][count++] = {
          record, At<Bf16>(replies, SlotOffset(slot, SlotBytes(stage, Leg::kReplies)))};
    }
  }
}

RoutedRows Exchange::Unpack(const PackedMatrix& matrix) {
  const size_t top_k = model_.top_k;
  const int count = parcel_counts_[shape_.stages];
  pool_.For(count, [&](int row, int /*thread*/) {
    const Parcel& parcel = scratch_.parcels[shape_.stages][row];
    kernels_.decode_row(parcel.record, At<float>(parcel.record, record_.scales), matrix,
                        scratch_.served_inputs + row * matrix.row_bytes());
    std::copy_n(At<float>(parcel.record, record_.weights), top_k,
                scratch_.served_weights + row * top_k);
    const Choices choices = ChoicesOf(parcel);
    for (int choice = 0; choice < model_.top_k; ++choice) {
      const ExpertHome& home = choices[choice];
      scratch_.served_choices[row * top_k + choice] =
          home.rank == shape_.rank ? home.slot : kServedElsewhere;
    }
  });
  return {count, scratch_.served_inputs, scratch_.served_choices, top_k, scratch_.served_weights};
}

Terms Exchange::Replies(int stage, int parcel) const {
  const int top_k = model_.top_k;
  const Choices choices = ChoicesOf(scratch_.parcels[stage][parcel]);
  const auto order = ByRisingId(choices.ids, top_k);
  Terms terms = {.packed = true};
  std::array<int, kMaxTopK> members;  // Of the terms.
  for (const int choice : std::span(order).first(top_k)) {
    const int member = MemberFor(stage, choices[choice]);
    const ExpertId subtree = SubtreeIn(stage, choices[choice]);
    if (member < 0 || (terms.count > 0 && terms.ids[terms.count - 1] == subtree)) continue;
    const int place = scratch_.stages[stage].places[parcel * top_k + choice];
    const Bf16* reply = At<Bf16>(Incoming(stage, Leg::kReplies, member),
                                 SlotOffset(place, SlotBytes(stage, Leg::kReplies)));
    const auto earlier = std::count(members.begin(), members.begin() + terms.count, member);
    members[terms.count] = member;
    terms.Add(subtree, reply + Product(earlier, model_.hidden));
  }
  return terms;
}

void Exchange::PreSum(int level, const Parcel& parcel, const Terms& terms) const {
  const ExpertHome* homes = ChoicesOf(parcel).homes;
  const auto subtree_of = [&](int term) {
    return level == 0 ? 0 : SubtreeIn(level - 1, homes[terms.ids[term]]);
  };
  Bf16* reply = parcel.reply;
  for (int next = 0; next < terms.count; reply += model_.hidden) {
    Terms part = {.packed = terms.packed};
    for (const int subtree = subtree_of(next); next < terms.count && subtree_of(next) == subtree;
         ++next) {
      part.Add(terms.ids[next], terms.rows[next]);
    }
    kernels_.presum(model_, part, reply);
  }
}

void Exchange::Hop(int stage, Leg leg) {
  const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
  const Slabs& out = leg == Leg::kRecords ? slabs.records_out : slabs.replies_out;
  transfers_.clear();
  for (int member = 0; member < shape_.TeamSize(stage); ++member) {
    const int peer = shape_.TeamMember(stage, member);
    if (peer == shape_.rank) continue;
    const size_t filled = SlotOffset(HeaderOf(out[member]).count, SlotBytes(stage, leg));
    std::byte* in = Incoming(stage, leg, member);
    HeaderOf(in) = {};  // No round's, so that a message without a header shows.
    transfers_.push_back({peer, {out[member], filled}, {in, out.bytes}});
    sent_bytes_[stage] += static_cast<int64_t>(filled);
  }
  if (transfers_.empty()) return;
  transport_.load()->Hop(transfers_);
  for (int member = 0; member < shape_.TeamSize(stage); ++member) CheckHeader(stage, leg, member);
}

void Exchange::CheckHeader(int stage, Leg leg, int member) {
  const SlabHeader& header = HeaderOf(Incoming(stage, leg, member));
  const int peer = shape_.TeamMember(stage, member);
  if (header.step != round_.step || header.visit != round_.visit) {
    Fail(peer, fmt::format("is in step {}, round {}", header.step, header.visit));
  }
  const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
  const bool fits = leg == Leg::kRecords
                        ? header.count >= 0 && header.count <= slabs.capacity
                        : header.count == HeaderOf(slabs.records_out[member]).count;
  if (!fits) Fail(peer, fmt::format("sent a slab with the wrong count, {}", header.count));
}

// Whatever passes keeps every later index within the tables and the scratch memory.
void Exchange::CheckRecord(const std::byte* record, int peer) {
  const auto* ids = At<ExpertId>(record, record_.experts);
  bool valid = *At<uint16_t>(record, record_.source) < shape_.ranks;
  for (int choice = 0; choice < model_.top_k; ++choice) {
    valid &= ids[choice] < model_.experts && std::count(ids, ids + choice, ids[choice]) == 0;
    valid &= ids[choice] / model_.group_experts() == ids[0] / model_.group_experts();
  }
  if (!valid) Fail(peer, "sent a token with impossible experts or source");
}

void Exchange::Fail(int peer, std::string_view fault) {
  Disconnect();
  throw Error(fmt::format("the ranks are out of step: rank {} is in step {}, round {}; rank {} {}",
                          shape_.rank, round_.step, round_.visit, peer, fault));
}

std::byte* Exchange::Incoming(int stage, Leg leg, int member) const {
  const ExchangeScratch::Stage& slabs = scratch_.stages[stage];
  const bool own = shape_.TeamMember(stage, member) == shape_.rank;
  if (leg == Leg::kRecords) return (own ? slabs.records_out : slabs.records_in)[member];
  return (own ? slabs.replies_out : slabs.replies_in)[member];
}

size_t Exchange::SlotBytes(int stage, Leg leg) const {
  return leg == Leg::kRecords ? record_.bytes
                              : Product(shape_.Replies(stage), model_.hidden, sizeof(Bf16));
}

Exchange::Choices Exchange::ChoicesOf(const Parcel& parcel) const {
  const int source = *At<uint16_t>(parcel.record, record_.source);
  return {At<ExpertId>(parcel.record, record_.experts), homes_ + Product(source, model_.experts)};
}

int Exchange::MemberFor(int stage, const ExpertHome& home) const {
  if (shape_.stages == 1) return home.rank;
  const int node = home.rank / shape_.ranks_per_node;
  if (stage == 0) return node;
  return node == shape_.rank / shape_.ranks_per_node ? home.rank % shape_.ranks_per_node : -1;
}

ExpertId Exchange::SubtreeIn(int stage, const ExpertHome& home) const {
  return stage + 1 < shape_.stages ? home.node_subtree : home.rank_subtree;
}

}  // namespace waybill::cpu
