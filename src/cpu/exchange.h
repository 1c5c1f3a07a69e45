// The protocol of device/exchange.h on the CPU.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "cpu/exchange_scratch.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace waybill::cpu {

// Quantized rows, each with its top_k choices.
struct RoutedRows {
  int count = 0;
  const std::byte* inputs = nullptr;
  const ExpertId* choices = nullptr;
  size_t choice_stride = 0;
  const float* weights = nullptr;  // [row][top_k]

  const ExpertId* Choices(int row) const { return choices + row * choice_stride; }
};

// In place of a choice that another rank serves.
constexpr ExpertId kServedElsewhere = 0xffff;

// One rank's side. All ranks make the same calls in the same order. Those that wait for others
// throw Error if one is lost or out of step. Must not outlive its arguments.
class Exchange {
 public:
  Exchange(const DecoderShape& shape, const ExchangeScratch& scratch, const Kernels& kernels,
           ThreadPool& pool);

  // As Executor's.
  void Connect(Transport& transport);
  void Disconnect();

  void BeginStep();
  std::array<int64_t, 2> sent_bytes() const { return sent_bytes_; }

  // Begins a round: sends the `capacity` rows from `first`, or as many of them as there are.
  // Returns the rows that came for this rank's experts, with indices of its matrices for choices.
  RoutedRows Dispatch(const MoeBlock& block, const RoutedRows& own, int first);

  // Ends it. Choice i of those rows gave row `slots[i]` of `outputs`. Each row that was sent gets
  // the sum of all its experts, in ExchangeScratch::sums.
  void Return(const int32_t* slots, const float* outputs);

 private:
  // A view of a parcel's choices, as its source placed them.
  struct Choices {
    const ExpertId* ids;
    const ExpertHome* homes;

    const ExpertHome& operator[](int choice) const { return homes[ids[choice]]; }
  };

  enum class Leg : uint8_t { kRecords, kReplies };

  void PackOwn(const PackedMatrix& matrix, const RoutedRows& own, int first);
  void Scatter(int stage);
  void Gather(int stage);
  RoutedRows Unpack(const PackedMatrix& matrix);
  // What the parcel's choices gave in the hop of `stage`, one term for each subtree.
  Terms Replies(int stage, int parcel) const;
  // Sums a parcel's terms as far as the way back from `level` hops allows.
  void PreSum(int level, const Parcel& parcel, const Terms& terms) const;

  void Hop(int stage, Leg leg);
  void CheckHeader(int stage, Leg leg, int member);
  void CheckRecord(const std::byte* record, int peer);
  [[noreturn]] void Fail(int peer, std::string_view fault);

  // The slab that came from a member. This rank's own stays where it was written.
  std::byte* Incoming(int stage, Leg leg, int member) const;
  size_t SlotBytes(int stage, Leg leg) const;
  Choices ChoicesOf(const Parcel& parcel) const;
  // Which member of the stage's team is on the way to `home`, or -1 if none is.
  int MemberFor(int stage, const ExpertHome& home) const;
  ExpertId SubtreeIn(int stage, const ExpertHome& home) const;

  const DecoderShape& model_;
  const ExchangeShape& shape_;
  const RecordLayout record_;
  const ExchangeScratch& scratch_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::atomic<Transport*> transport_ = nullptr;
  std::atomic<bool> disconnected_ = false;
  std::vector<Transfer> transfers_;

  SlabHeader round_;
  const ExpertHome* homes_ = nullptr;  // Of the round's layer.
  std::array<int, 3> parcel_counts_ = {};
  std::array<int64_t, 2> sent_bytes_ = {};
};

}  // namespace waybill::cpu
