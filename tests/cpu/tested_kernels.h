#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace waybill::cpu {

// SupportedKernels(), and AVX2's once more with the GEMM's loops and tiles for AVX-512 VNNI, whose
// instruction Highway then emulates. So those loops are tested on a processor without it.
std::vector<Kernels> TestedKernels();

}  // namespace waybill::cpu
