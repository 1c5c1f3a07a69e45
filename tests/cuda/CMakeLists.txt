if(WAYBILL_CUDA)
  waybill_test(cuda waybill_cuda waybill_model CUDA::cudart_static)
endif()
