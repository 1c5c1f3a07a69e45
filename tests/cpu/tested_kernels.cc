#include "tested_kernels.h"

#include "cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tested_kernels.cc"
#include <hwy/foreach_target.h>  // Repeats this file for each target; must precede highway.h.
#include <hwy/highway.h>
#include <hwy/targets.h>

#if HWY_TARGET == HWY_AVX2
#include "cpu/simd/gemm-inl.h"
#endif

#if HWY_ONCE
namespace waybill::cpu {

std::vector<Kernels> TestedKernels() {
  std::vector<Kernels> all = SupportedKernels();
#if HWY_TARGETS & HWY_AVX2
  Kernels wide = all.back();
  wide.multiply = N_AVX2::Multiply<N_AVX2::VnniMachine>;
  all.push_back(wide);
#endif
  return all;
}

}  // namespace waybill::cpu
#endif
