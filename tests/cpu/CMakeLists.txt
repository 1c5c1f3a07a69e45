waybill_test(cpu waybill_cpu hwy::hwy)
target_sources(cpu_test PRIVATE tested_kernels.cc)
target_include_directories(cpu_test PRIVATE .)  # Highway includes some sources by name.
