file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(waybill_test_support STATIC ${support_sources})
waybill_expose_headers(waybill_test_support support ${CMAKE_CURRENT_SOURCE_DIR}/support)
target_link_libraries(waybill_test_support PUBLIC waybill_base GTest::gmock rapidcheck)

# Tests are many and short, so compiling them costs more than running them.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

# waybill_test(NAME library...) makes the program NAME_test of this folder's *_test.cc files.
function(waybill_test name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE waybill_test_support GTest::gmock_main ${ARGN})
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1 TIMEOUT 900)
endfunction()

foreach(module IN LISTS WAYBILL_MODULES)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${module}/CMakeLists.txt)
    add_subdirectory(${module})
  endif()
endforeach()
