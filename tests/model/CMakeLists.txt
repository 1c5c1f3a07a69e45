waybill_test(model waybill_model waybill_cpu waybill_cuda)

foreach(driver IN ITEMS draft_driver weights_driver)
  add_executable(${driver} ${driver}.cc)
  target_link_libraries(${driver} PRIVATE waybill_model waybill_cpu waybill_cuda)
endforeach()
