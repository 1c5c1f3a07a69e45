// Include before any of Highway. Each target costs a compilation of every kernel, so there are few.
// Highway insists on the baseline ones; those without FMA get no kernels.
#pragma once

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON_WITHOUT_AES | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR))
