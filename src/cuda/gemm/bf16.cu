#include "cuda/gemm/kernel.cuh"

namespace waybill::cuda {

template void LaunchGemm<Element::kBf16, Element::kBf16>(const Gemm&, const Tiling&, cudaStream_t);
template void LaunchGemm<Element::kInt8, Element::kBf16>(const Gemm&, const Tiling&, cudaStream_t);
template void LaunchGemm<Element::kInt4, Element::kBf16>(const Gemm&, const Tiling&, cudaStream_t);

}  // namespace waybill::cuda
