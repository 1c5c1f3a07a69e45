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
          .probe_arithmetic = ProbeArithmetic<ThisMachine>};
}

#if HWY_TARGET == HWY_AVX3
// Highway's own target of this name would compile every kernel again, and leave out Cascade Lake.
static Kernels VnniKernels() {
  Kernels kernels = TargetKernels();
  kernels.target = "AVX3_DL";
  kernels.multiply = Multiply<VnniMachine>;
  kernels.probe_arithmetic = ProbeArithmetic<VnniMachine>;
  return kernels;
}
#endif

}  // namespace waybill::cpu::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace waybill::cpu {

std::vector<Kernels> SupportedKernels() {
  const std::pair<int64_t, Kernels (*)()> targets[] = {
      {HWY_AVX3, HWY_CHOOSE_AVX3(TargetKernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(TargetKernels)},
      {HWY_NEON_WITHOUT_AES, HWY_CHOOSE_NEON_WITHOUT_AES(TargetKernels)},
  };
  const int64_t available = hwy::SupportedTargets() & HWY_TARGETS;
  std::vector<Kernels> supported;
#if HWY_TARGETS & HWY_AVX3
  if ((available & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni")) {
    supported.push_back(N_AVX3::VnniKernels());
  }
#endif
  for (const auto& [target, kernels] : targets) {
    if ((available & target) != 0) supported.push_back(kernels());
  }
  return supported;
}

}  // namespace waybill::cpu
#endif
