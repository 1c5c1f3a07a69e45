# The engine's tests use it too.
add_library(waybill_thread_transport STATIC threads/thread_transport.cc)
target_include_directories(waybill_thread_transport PUBLIC threads)
target_link_libraries(waybill_thread_transport PUBLIC waybill_device)

waybill_test(parallel waybill_parallel waybill_model waybill_cpu waybill_cuda
             waybill_thread_transport)
