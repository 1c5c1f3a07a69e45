waybill_test(cpu waybill_cpu hwy::hwy)
target_include_directories(cpu_test PRIVATE .)  # Highway includes math_test.cc by name.
