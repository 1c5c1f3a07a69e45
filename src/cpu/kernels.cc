#include "cpu/kernels.h"

#include "cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels.cc"
#include <hwy/foreach_target.h>  // Repeats this file for each target; must precede highway.h.
#include <hwy/highway.h>
#include <hwy/targets.h>

#if HWY_NATIVE_FMA
#include "cpu/simd/attention-inl.h"
#include "cpu/simd/experts-inl.h"
#include "cpu/simd/gemm-inl.h"
#include "cpu/simd/pack-inl.h"
#include "cpu/simd/probes-inl.h"
#include "cpu/simd/records-inl.h"
#include "cpu/simd/rows-inl.h"
#include "cpu/simd/sample-inl.h"

// Not under the target's attributes, since it runs on any processor.
namespace waybill::cpu::HWY_NAMESPACE {

static Kernels TargetKernels() {
  return {.target = hwy::TargetName(HWY_TARGET),
          .pack = Pack,
          .embed = Embed,
          .normalize = Normalize,
          .quantize = QuantizeRow,
          .multiply = Multiply<ThisMachine>,
          .rope_turns = RopeTurns,
          .append_to_cache = AppendToCache,
          .attend = Attend,
          .choose_experts = ChooseExperts,
          .combine = Combine,
          .presum = PreSum,
          .encode_row = EncodeRow,
          .decode_row = DecodeRow,
          .draw = DrawToken,
          .probe_memory = ProbeMemory,
          .probe_arithmetic = ProbeArithmetic};
}

}  // namespace waybill::cpu::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace waybill::cpu {

std::vector<Kernels> SupportedKernels() {
  const std::pair<int64_t, Kernels (*)()> targets[] = {
      {HWY_AVX3_DL, HWY_CHOOSE_AVX3_DL(TargetKernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(TargetKernels)},
      {HWY_NEON_WITHOUT_AES, HWY_CHOOSE_NEON_WITHOUT_AES(TargetKernels)},
  };
  std::vector<Kernels> supported;
  for (const auto& [target, kernels] : targets) {
    if ((hwy::SupportedTargets() & HWY_TARGETS & target) != 0) supported.push_back(kernels());
  }
  return supported;
}

}  // namespace waybill::cpu
#endif
