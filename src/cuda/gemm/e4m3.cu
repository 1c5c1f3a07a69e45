#include "cuda/gemm/kernel.cuh"

namespace waybill::cuda {

template void LaunchGemm<Element::kE4m3, Element::kE4m3>(const Gemm&, const Tiling&, cudaStream_t);
template void LaunchGemm<Element::kInt4, Element::kE4m3>(const Gemm&, const Tiling&, cudaStream_t);

}  // namespace waybill::cuda
