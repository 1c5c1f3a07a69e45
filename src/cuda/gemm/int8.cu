#include "cuda/gemm/kernel.cuh"

namespace waybill::cuda {

template void LaunchGemm<Element::kInt8, Element::kInt8>(const Gemm&, const Tiling&, cudaStream_t);
template void LaunchGemm<Element::kInt4, Element::kInt8>(const Gemm&, const Tiling&, cudaStream_t);

}  // namespace waybill::cuda
