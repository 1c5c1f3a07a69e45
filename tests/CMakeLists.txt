include(GoogleTest)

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
  # Each case is a test of its own to ctest, so that the long ones spread over the cores.
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                       DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ENVIRONMENT RC_PARAMS=seed=1 TIMEOUT 900)
endfunction()

foreach(module IN LISTS WAYBILL_MODULES)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${module}/CMakeLists.txt)
    add_subdirectory(${module})
  endif()
endforeach()
