add_executable(trace_handover_bench trace_handover_bench.cc)
target_link_libraries(trace_handover_bench PRIVATE waybill_scheduler benchmark::benchmark_main)

if(WAYBILL_CUDA)
  add_executable(exchange_bench exchange_bench.cc)
  target_link_libraries(exchange_bench PRIVATE waybill_cuda waybill_parallel CUDA::cudart_static
                                               benchmark::benchmark_main)
  add_executable(gemm_bench gemm_bench.cc)
  target_link_libraries(gemm_bench PRIVATE waybill_cuda CUDA::cudart_static benchmark::benchmark)
endif()
