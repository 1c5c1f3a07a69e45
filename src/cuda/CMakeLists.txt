if(NOT WAYBILL_CUDA)
  waybill_module(cuda USES device ONLY without_cuda.cc)
  return()
endif()

waybill_module(cuda USES device PRIVATE CUDA::cudart_static EXCLUDE without_cuda.cc)
target_include_directories(waybill_cuda SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
