#include "cuda/attention/attention.h"
#include "cuda/attention/feed.cuh"
#include "cuda/attention/fold.cuh"
#include "cuda/launch.cuh"
#include "cuda/pipeline.cuh"

namespace waybill::cuda {
namespace {

// d (+)= a x b, where b is a page's keys (kMajor K) or its values (kMajor MN).
template <gmma::Major kMajor, int kWords, int kCount>
__device__ void Multiply(uint32_t (&a)[kWords], const std::byte* b, float (&d)[kCount], bool add) {
  using T = cute::bfloat16_t;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::_16>;
  using Mma = decltype(gmma::rs_op_selector<T, T, float, Shape, gmma::Major::K, kMajor>());
  const uint64_t descriptor = Descriptor(b, kPageSlabBytes);
  Pin(a);
  Pin(d);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kWords / 4; ++k) {
    const int step = kMajor == gmma::Major::K ? CacheOffset(0, 16 * k) : CacheOffset(16 * k, 0);
    StartMma<Mma>(d, add || k > 0, a[4 * k], a[4 * k + 1], a[4 * k + 2], a[4 * k + 3],
                  descriptor + step / 16);
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  Pin(d);
}

// A thread holds two queries, h = 0 and 1, and of each the columns that StartMma() describes.
template <int kDim>
struct Segment {
  float peak[2] = {kNoKeys, kNoKeys};
  float mass[2] = {};  // Of this thread's columns, until the segment ends.

  // Turns a page's scores into weights, and rescales `out` to their peak.
  __device__ void Absorb(const float (&scores)[kPageTokens / 2], float scale,
                         uint32_t (&weights)[kPageTokens / 4], float (&out)[kDim / 2]) {
    float highest[2] = {-INFINITY, -INFINITY};
    float decay[2];
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i)
      highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for (const int mask : {1, 2}) {
        highest[h] = fmaxf(highest[h], __shfl_xor_sync(kAllLanes, highest[h], mask));
      }
      highest[h] = fmaxf(peak[h], highest[h] * scale);
      decay[h] = Exp2(peak[h] - highest[h]);
      peak[h] = highest[h];
      mass[h] *= decay[h];
    }
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i) {
      const float low = Exp2(fmaf(scores[2 * i], scale, -peak[i % 2]));
      const float high = Exp2(fmaf(scores[2 * i + 1], scale, -peak[i % 2]));
      mass[i % 2] += low + high;
      weights[i] = PackBf16(low, high);
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out[i] *= decay[i / 2 % 2];
  }

  __device__ float WholeMass(int h) const {
    float whole = mass[h];
    for (const int mask : {1, 2}) whole += __shfl_xor_sync(kAllLanes, whole, mask);
    return whole;
  }
};

// One of a thread's two queries.
struct Query {
  int row, head;
  bool present;
};

__device__ Query FindQuery(const AttentionArguments& a, const HeadTask& own, int h) {
  const int query = own.task.first_query + threadIdx.x / kWarp * 16 + Lane() / 4 + 8 * h;
  const int group = a.heads.group();
  const bool present = query < own.task.end_query;
  const int row = own.task.first_row + query / group;
  return {own.task.gathered && present ? a.table.gathered_rows[row] : row,
          own.kv_head * group + query % group, present};
}

template <int kDim>
__device__ void StorePartial(const AttentionArguments& a, const Query& query, int h, int segment,
                             float2 total, const float (&out)[kDim / 2]) {
  if (!query.present) return;
  const int column = Lane() % 4 * 2;
  const RowInfo& info = a.table.rows[query.row];
  const int partial = info.first_partial + max(segment - info.first_segment, 0);
  const size_t index = Product(partial, a.heads.count) + query.head;
  if (column == 0) a.partial_totals[index] = total;
  auto* own = reinterpret_cast<float2*>(a.partial_outputs + index * a.heads.dim + column);
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    if (i * 8 + column < a.heads.dim) own[4 * i] = {out[4 * i + 2 * h], out[4 * i + 2 * h + 1]};
  }
}

template <int kDim>
__device__ void StoreOutput(const AttentionArguments& a, const Query& query, int h,
                            const SoftmaxTotal& total, const float (&folded)[kDim / 2]) {
  if (!query.present) return;
  const int column = Lane() % 4 * 2;
  auto* own = reinterpret_cast<uint32_t*>(a.outputs + Product(query.row, a.out.groups, kGroupSize) +
                                          query.head * a.heads.dim + column);
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    const uint32_t pair = PackBf16(total.Normalize(folded[4 * i + 2 * h]),
                                   total.Normalize(folded[4 * i + 2 * h + 1]));
    if (i * 8 + column < a.heads.dim) own[4 * i] = pair;
  }
}

template <int kDim, class P>
__device__ void RunTask(const AttentionArguments& a, const HeadTask& own,
                        typename P::Control& control, Ring& ring) {
  const AttentionTask& task = own.task;
  const float scale = a.scale * 1.44269504f;  // For Exp2().
  const int column = Lane() % 4 * 2;
  const int earliest = task.first_position + task.first_query / a.heads.group();
  int last_key[2];
  uint32_t queries[kDim / 4];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Query query = FindQuery(a, own, h);
    last_key[h] = task.first_position + query.row - task.first_row - column;
    const auto* source = reinterpret_cast<const uint32_t*>(
        a.queries + (Product(query.row, a.heads.count) + query.head) * kDim + column);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) queries[2 * i + h] = query.present ? source[4 * i] : 0;
  }
  SoftmaxTotal totals[2];
  float folded[kDim / 2] = {};
  float out[kDim / 2] = {};
  for (int page = task.first_page; page < task.end_page;) {
    const int first = page;
    Segment<kDim> segment;
    for (; page < min(task.end_page, first + kSegmentPages); ++page) {
      float scores[kPageTokens / 2];
      control.full[ring.slot].wait(ring.phase);
      Multiply<gmma::Major::K>(queries, P::Keys(ring.slot), scores, false);
      if ((page + 1) * kPageTokens > earliest) {
#pragma unroll
        for (int i = 0; i < kPageTokens / 2; ++i) {
          if (i / 4 * 8 + i % 2 > last_key[i / 2 % 2] - page * kPageTokens) scores[i] = -INFINITY;
        }
      }
      if (page == 0 && column < a.first_key) scores[0] = scores[2] = -INFINITY;
      uint32_t weights[kPageTokens / 4];
      segment.Absorb(scores, scale, weights, out);
      Multiply<gmma::Major::MN>(weights, P::Values(ring.slot), out, page > first);
      control.Release(ring.slot);
      ring = ring.Next(P::Stages(a.heads));
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float mass = segment.WholeMass(h);
      if (task.first_page > 0) {
        StorePartial<kDim>(a, FindQuery(a, own, h), h, first / kSegmentPages,
                           {segment.peak[h], mass}, out);
        continue;
      }
      const Fold fold = totals[h].Add(segment.peak[h], mass);
#pragma unroll
      for (int n = 0; n < kDim / 4; ++n) {
        const int i = n / 2 * 4 + 2 * h + n % 2;
        folded[i] = fold(folded[i], out[i]);
      }
    }
  }
  if (task.first_page > 0) return;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Query query = FindQuery(a, own, h);
    if (task.split) {
      StorePartial<kDim>(a, query, h, 0, {totals[h].peak, totals[h].mass}, folded);
    } else {
      StoreOutput<kDim>(a, query, h, totals[h], folded);
    }
  }
}

// Decoding fills few of a warpgroup's 64 queries, but waits on memory, so the padding costs nothing
// and one body serves every case. Two warpgroups halve a long range's traffic from L2.
template <int kDim, int kWarpgroups>
__global__ __launch_bounds__((kWarpgroups + 1) * kWarpgroup, 3 - kWarpgroups) void AttendKernel(
    const __grid_constant__ AttentionArguments a) {
  using P = Pipeline<kDim, kWarpgroups>;
  auto& control = P::Control::Make(4 * kWarpgroups, a.heads.fp8 ? kWideningWarps : 1);
  auto& stored = P::Fp8Control::Make(kWideningWarps);
  if (WarpIndex() < 4 * kWarpgroups) {
    cutlass::arch::warpgroup_reg_alloc<kWarpgroups == 1 ? 224 : 232>();
    AwaitPrevious();
    for (Ring ring;;) {
      control.full[ring.slot].wait(ring.phase);
      const HeadTask own = control.tasks[ring.slot];
      if (own.task.end_query == 0) break;
      RunTask<kDim, P>(a, own, control, ring);
    }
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
