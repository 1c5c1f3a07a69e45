// A warpgroup's walk over a task's pages. A thread holds two queries, h = 0 and 1, and of each the
// columns that StartMma() describes.
#pragma once

#include "cuda/attention/feed.cuh"
#include "cuda/attention/fold.cuh"
#include "cuda/pipeline.cuh"

namespace waybill::cuda {

// Starts d (+)= a x b, where b is a page's keys (kMajor K) or its values (kMajor MN).
template <gmma::Major kMajor, int kWords, int kCount>
__device__ void StartProduct(uint32_t (&a)[kWords], uint32_t b, float (&d)[kCount], bool add) {
  using T = cute::bfloat16_t;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::_16>;
  using Mma = decltype(gmma::rs_op_selector<T, T, float, Shape, gmma::Major::K, kMajor>());
  Pin(a);
  Pin(d);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kWords / 4; ++k) {
    const int step = kMajor == gmma::Major::K ? CacheOffset(0, 16 * k) : CacheOffset(16 * k, 0);
    StartMma<Mma>(d, add || k > 0, a[4 * k], a[4 * k + 1], a[4 * k + 2], a[4 * k + 3],
                  Descriptor(b + step / 16, kPageSlabBytes));
  }
  cute::warpgroup_commit_batch();
}

// Waits for the product that writes `d`, which `kLater` others follow.
template <int kLater, int kCount>
__device__ void AwaitProduct(float (&d)[kCount]) {
  cute::warpgroup_wait<kLater>();
  Pin(d);
}

using Scores = float[kPageTokens / 2];
using Terms = uint32_t[kPageTokens / 4];  // Pairs of bf16.

// One segment's softmax.
struct Segment {
  float level[2] = {kNoKeys, kNoKeys};
  float mass[2] = {};  // Of this thread's columns, until the segment ends.
  float decay[2];      // What brings earlier sums to the levels, after they rose.

  // Turns a page's scores into terms, in place. Returns whether a level of the warp rose.
  __device__ bool Absorb(Scores& scores, float scale, bool first) {
    float peaks[2];
    bool rises = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float halves[2] = {scores[2 * h], scores[2 * h + 1]};
#pragma unroll
      for (int i = 2; i < kPageTokens / 4; ++i) {
        halves[i % 2] = fmaxf(halves[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
      }
      peaks[h] = fmaxf(halves[0], halves[1]) * scale;
      rises |= MustRise(level[h], peaks[h]);
    }
    rises = first || __any_sync(kAllLanes, rises);
    if (rises) RaiseLevels(peaks);
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) {
      scores[i] = Exp2(fmaf(scores[i], scale, -level[i / 2 % 2]));
    }
#pragma unroll
    for (int i = 0; i < kPageTokens / 4; ++i) mass[i % 2] += scores[2 * i] + scores[2 * i + 1];
    return rises;
  }

  template <int kCount>
  __device__ void Rescale(float (&out)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= decay[i / 2 % 2];
  }

  __device__ float WholeMass(int h) const {
    float whole = mass[h];
    for (const int mask : {1, 2}) whole += __shfl_xor_sync(kAllLanes, whole, mask);
    return whole;
  }

 private:
  __device__ void RaiseLevels(float (&peaks)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for (const int mask : {1, 2}) {
        peaks[h] = fmaxf(peaks[h], __shfl_xor_sync(kAllLanes, peaks[h], mask));
      }
      const float raised = MustRise(level[h], peaks[h]) ? peaks[h] : level[h];
      decay[h] = Exp2(level[h] - raised);
      mass[h] *= decay[h];
      level[h] = raised;
    }
  }
};

__device__ inline void Round(const Scores& scores, Terms& terms) {
#pragma unroll
  for (int i = 0; i < kPageTokens / 4; ++i) terms[i] = PackBf16(scores[2 * i], scores[2 * i + 1]);
}

// Which keys a thread's queries may see.
struct Mask {
  int earliest;     // Position of any query.
  int last_key[2];  // Less this thread's first column.
  bool skips_first;

  __device__ void Apply(Scores& scores, int page) const {
    if ((page + 1) * kPageTokens > earliest) {
#pragma unroll
      for (int i = 0; i < kPageTokens / 2; ++i) {
        if (i / 4 * 8 + i % 2 > last_key[i / 2 % 2] - page * kPageTokens) scores[i] = -INFINITY;
      }
    }
    if (page == 0 && skips_first) scores[0] = scores[2] = -INFINITY;
  }
};

// Calls close(first page, segment, sums) for each segment. Requires that the stage at `ring` is
// full, and leaves `ring` after the task's last.
template <class P, int kWords, class Close>
__device__ void Walk(const AttentionArguments& a, const AttentionTask& task, const Mask& mask,
                     uint32_t (&queries)[kWords], typename P::Control& control, Ring& ring,
                     Close close) {
  Scores scores;
  Terms terms;
  float out[2 * kWords] = {};
  const uint32_t first_stage = HeldMmaAddress(P::Keys(0));
  const auto after = [&](Ring at) { return at.Next(P::Stages(a.heads)); };
  const auto await_page = [&](Ring at) { control.full[at.slot].wait(at.phase); };
  const auto start_scores = [&](Ring at) {
    const uint32_t keys = first_stage + at.slot * (P::kStageBytes / 16);
    StartProduct<gmma::Major::K>(queries, keys, scores, false);
  };
  const auto start_sums = [&](bool add) {
    const uint32_t values = first_stage + (2 * ring.slot + 1) * (P::kStageBytes / 32);
    StartProduct<gmma::Major::MN>(terms, values, out, add);
  };
  const auto advance = [&] {
    control.Release(ring.slot);
    ring = after(ring);
  };

  if constexpr (P::kOverlaps) {
    start_scores(ring);
    AwaitProduct<0>(scores);
  }
  for (int page = task.first_page; page < task.end_page;) {
    const int first = page;
    const int end = min(task.end_page, first + kSegmentPages);
    Segment segment;
    if constexpr (P::kOverlaps) {
      mask.Apply(scores, page);
      segment.Absorb(scores, a.scale, true);
      Round(scores, terms);
      if (page + 1 < task.end_page) await_page(after(ring));
#pragma unroll 1
      for (++page; page < end; ++page) {
        start_scores(after(ring));
        start_sums(page > first + 1);
        if (page + 1 < task.end_page) await_page(after(after(ring)));
        AwaitProduct<1>(scores);
        mask.Apply(scores, page);
        const bool rose = segment.Absorb(scores, a.scale, false);
        Pin(scores);
        // In two branches, or ptxas would move the wait above the softmax.
        if (rose) {
          AwaitProduct<0>(out);
          segment.Rescale(out);
        }
        AwaitProduct<0>(out);
        Round(scores, terms);
        advance();
      }
      start_sums(page > first + 1);
      // After the last page its scores are made again, since a branch would part the products.
      start_scores(page < task.end_page ? after(ring) : ring);
      AwaitProduct<1>(out);
      close(first, segment, out);
      AwaitProduct<0>(scores);
      advance();
    } else {
#pragma unroll 1
      for (; page < end; ++page) {
        await_page(ring);
        start_scores(ring);
        AwaitProduct<0>(scores);
        mask.Apply(scores, page);
        const bool rose = segment.Absorb(scores, a.scale, page == first);
        Round(scores, terms);
        if (rose && page > first) segment.Rescale(out);
        start_sums(page > first);
        AwaitProduct<0>(out);
        advance();
      }
      close(first, segment, out);
    }
  }
}

}  // namespace waybill::cuda
