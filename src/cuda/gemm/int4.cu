#include "cuda/gemm/kernel.cuh"

namespace waybill::cuda {

template void LaunchGemm<Element::kInt4>(const Gemm&, const Tiling&, cudaStream_t);

}  // namespace waybill::cuda
