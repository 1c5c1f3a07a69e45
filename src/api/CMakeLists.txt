# It uses the other modules privately, so that its users see one header, as <waybill/waybill.h>.
add_library(waybill_api STATIC waybill.cc)
waybill_expose_headers(waybill_api waybill ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(waybill_api PRIVATE waybill_engine)
target_compile_features(waybill_api INTERFACE cxx_std_20)

# Only tells the linter the example's flags. A test builds it against the installed package.
add_library(waybill_api_example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/rollout.cc)
target_link_libraries(waybill_api_example PRIVATE waybill_api)
