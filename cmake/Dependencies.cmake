# The installed CMake package reads this file too.
find_package(Boost 1.88 CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy 1.3 CONFIG REQUIRED)
find_package(indicators CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_library(SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)  # Its .pc file would add the trainer.
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis>=1.2)
pkg_check_modules(jpeg REQUIRED IMPORTED_TARGET libjpeg>=3)  # libjpeg-turbo, as Pillow has.
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(png REQUIRED IMPORTED_TARGET libpng)
pkg_check_modules(ucx REQUIRED ucx)  # Loaded at run time, not linked.
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

if(WAYBILL_CUDA)
  find_package(CUDAToolkit 13 REQUIRED)
  find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90.hpp REQUIRED)
endif()

if(WAYBILL_TESTS)
  find_package(benchmark CONFIG REQUIRED)
  find_package(GTest CONFIG REQUIRED)
  find_package(rapidcheck CONFIG REQUIRED)
endif()
