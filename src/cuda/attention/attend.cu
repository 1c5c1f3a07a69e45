#include "cuda/attention/attention.h"
#include "cuda/attention/walk.cuh"
#include "cuda/launch.cuh"
#include "cuda/rows/fragment.cuh"

namespace waybill::cuda {
namespace {

// One of a thread's two queries.
struct Query {
  int row, head;
  bool present;
};

__device__ Query FindQuery(const AttentionArguments& a, const HeadTask& own, int h) {
  const int query = own.task.first_query + threadIdx.x / kWarp * 16 + Lane() / 4 + 8 * h;
  const int position = a.PositionOf(query);
  const bool present = query < own.task.end_query;
  const int row = own.task.first_row + position;
  return {own.task.gathered && present ? a.table.gathered_rows[row] : row,
          query + (own.kv_head - position) * a.group, present};
}

// Where a split task's first segment goes, as [partial][head]; -1 if the query is absent.
__device__ int FirstPartial(const AttentionArguments& a, const AttentionTask& task,
                            const Query& query) {
  if (!task.split || !query.present) return -1;
  const RowInfo& info = a.table.rows[query.row];
  const int later = max(task.first_page / kSegmentPages - info.first_segment, 0);
  return (info.first_partial + later) * a.heads.count + query.head;
}

template <int kDim>
__device__ void StorePartial(const AttentionArguments& a, int index, int h, float2 total,
                             const float (&out)[kDim / 2]) {
  const int column = Lane() % 4 * 2;
  if (column == 0) a.partial_totals[index] = total;
  auto* own = reinterpret_cast<float2*>(a.partial_outputs + Product(index, a.heads.dim) + column);
  const int room = a.heads.dim - column;
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    if (i * 8 < room) own[4 * i] = {out[4 * i + 2 * h], out[4 * i + 2 * h + 1]};
  }
}

template <int kDim>
__device__ void StoreOutput(const AttentionArguments& a, const Query& query, int h,
                            const SoftmaxTotal& total, const float (&folded)[kDim / 2]) {
  uint32_t pairs[kDim / 8];
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    pairs[i] = PackBf16(total.Normalize(folded[4 * i + 2 * h]),
                        total.Normalize(folded[4 * i + 2 * h + 1]));
  }
  if constexpr (kDim == kGroupSize) {
    if (a.finishes_whole_rows()) {
      return StoreFragment(pairs, a.out, query.row, query.head, query.present);
    }
  }
  if (!query.present) return;
  const int column = Lane() % 4 * 2;
  auto* own = reinterpret_cast<uint32_t*>(a.outputs + Product(query.row, a.out.groups, kGroupSize) +
                                          query.head * a.heads.dim + column);
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    if (i * 8 + column < a.heads.dim) own[4 * i] = pairs[i];
  }
}

template <int kDim, class P>
__device__ void RunTask(const AttentionArguments& a, const HeadTask& own,
                        typename P::Control& control, Ring& ring) {
  const AttentionTask& task = own.task;
  const int column = Lane() % 4 * 2;
  Mask mask = {.earliest = task.first_position + a.PositionOf(task.first_query),
               .skips_first = column < a.first_key};
  const uint32_t* sources[2];
  __shared__ int partials[2][2 * kWarpgroup];  // For want of registers.
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Query query = FindQuery(a, own, h);
    mask.last_key[h] = task.first_position + query.row - task.first_row - column;
    partials[h][threadIdx.x] = FirstPartial(a, task, query);
    const Bf16* source = a.queries + (Product(query.row, a.heads.count) + query.head) * kDim;
    sources[h] = query.present ? reinterpret_cast<const uint32_t*>(source + column) : nullptr;
  }
  AwaitPrevious();
  uint32_t queries[kDim / 4];
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i) {
    queries[i] = sources[i % 2] != nullptr ? sources[i % 2][i / 2 * 4] : 0;
  }
  SoftmaxTotal totals[2];
  float folded[kDim / 2] = {};
  const auto close = [&](int first_page, const Segment& segment, const float (&out)[kDim / 2]) {
    const float mass[2] = {segment.WholeMass(0), segment.WholeMass(1)};
    if (task.first_page > 0) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        int& partial = partials[h][threadIdx.x];
        if (partial < 0) continue;
        StorePartial<kDim>(a, partial, h, {segment.level[h], mass[h]}, out);
        partial += a.heads.count;
      }
      return;
    }
    const Fold folds[2] = {totals[0].Add(segment.level[0], mass[0]),
                           totals[1].Add(segment.level[1], mass[1])};
    if (first_page > 0 && __any_sync(kAllLanes, folds[0].before != 1 || folds[1].before != 1)) {
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) folded[i] = folds[i / 2 % 2].Rescale(folded[i]);
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) folded[i] = folds[i / 2 % 2].Add(folded[i], out[i]);
  };
  Walk<P>(a, task, mask, queries, control, ring, close);
  if (task.first_page > 0) return;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (!task.split) {
      StoreOutput<kDim>(a, FindQuery(a, own, h), h, totals[h], folded);
    } else if (const int partial = partials[h][threadIdx.x]; partial >= 0) {
      StorePartial<kDim>(a, partial, h, {totals[h].level, totals[h].mass}, folded);
    }
  }
}

// Decoding fills few of a warpgroup's 64 queries, but waits on memory, so the padding costs nothing
// and one body serves every case. Two warpgroups halve a long range's traffic from L2.
template <int kDim, int kWarpgroups>
__global__ __launch_bounds__((kWarpgroups + 1) * kWarpgroup, 3 - kWarpgroups) void AttendKernel(
    const __grid_constant__ AttentionArguments a) {
  using P = Pipeline<kDim, kWarpgroups>;
  auto& control =
      P::Control::Make(kWarpgroups * kWarpgroup, a.heads.fp8 ? kWideningWarps * kWarp : 1);
  auto& stored = P::Fp8Control::Make(kWideningWarps * kWarp);
  if (WarpIndex() < 4 * kWarpgroups) {
    cutlass::arch::warpgroup_reg_alloc<kWarpgroups == 1 ? 224 : 232>();
    for (Ring ring;;) {
      control.full[ring.slot].wait(ring.phase);
      const HeadTask own = control.tasks[ring.slot];
      if (own.task.end_query == 0) break;
      RunTask<kDim, P>(a, own, control, ring);
    }
    AwaitPrevious();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kWarpgroups == 1 ? 32 : 40>();
    if (WarpIndex() > 4 * kWarpgroups) {
      if (a.heads.fp8) WidenPages<kDim, P>(stored, control);
    } else if (Lane() == 0) {
      if (a.heads.fp8) return LoadPages<kDim>(a, stored, P::kFp8Stages, P::Stored);
      LoadPages<kDim>(a, control, P::kStages, P::Keys);
    }
  }
}

template <int kDim, int kWarpgroups>
void LaunchAttend(const AttentionArguments& a, int multiprocessors, cudaStream_t stream) {
  using P = Pipeline<kDim, kWarpgroups>;
  Launch(AttendKernel<kDim, kWarpgroups>,
         {dim3(multiprocessors * (3 - kWarpgroups)), dim3((kWarpgroups + 1) * kWarpgroup),
          P::SharedBytes(a.heads)},
         stream, a);
}

}  // namespace

void Attend(const AttentionArguments& arguments, int warpgroups, int multiprocessors,
            cudaStream_t stream) {
  const bool narrow = arguments.heads.padded_dim() == 64;
  const auto launch = warpgroups == 1 ? (narrow ? LaunchAttend<64, 1> : LaunchAttend<128, 1>)
                                      : (narrow ? LaunchAttend<64, 2> : LaunchAttend<128, 2>);
  launch(arguments, multiprocessors, stream);
}

}  // namespace waybill::cuda
