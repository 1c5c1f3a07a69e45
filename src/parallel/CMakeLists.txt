waybill_module(parallel USES base device PRIVATE spdlog::spdlog ${CMAKE_DL_LIBS})
target_include_directories(waybill_parallel SYSTEM PRIVATE ${ucx_INCLUDE_DIRS})
