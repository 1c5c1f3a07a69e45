# The plain formulas are slow enough with optimization.
add_library(waybill_device_rig STATIC closeness.cc plain.cc rig.cc test_weights.cc)
target_compile_options(waybill_device_rig PRIVATE -O2)
target_link_libraries(waybill_device_rig PUBLIC waybill_device)

waybill_test(device waybill_device_rig waybill_cpu waybill_cuda)
