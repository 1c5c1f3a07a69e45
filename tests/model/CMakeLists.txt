waybill_test(model waybill_model waybill_cpu waybill_cuda)

add_executable(draft_driver draft_driver.cc)
target_link_libraries(draft_driver PRIVATE waybill_model waybill_cpu waybill_cuda)
