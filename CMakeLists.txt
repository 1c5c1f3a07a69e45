cmake_minimum_required(VERSION 3.28)
project(waybill VERSION 0.1.0 LANGUAGES C CXX)

option(WAYBILL_CUDA "Build the Hopper back end when nvcc is found" ON)
option(WAYBILL_TESTS "Build the tests and benchmarks" ON)
option(WAYBILL_FUZZ "Link the fuzz targets with libFuzzer, which needs Clang" OFF)
option(WAYBILL_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)

foreach(module IN LISTS WAYBILL_MODULES)
  add_subdirectory(src/${module})
endforeach()

if(WAYBILL_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
  add_subdirectory(fuzz)
endif()

include(cmake/Install.cmake)
include(cmake/Package.cmake)
