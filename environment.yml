# What building waybill needs. scripts/run and scripts/test install it; see scripts/setup.sh.
name: waybill
channels: [conda-forge]
dependencies:
  # toolchain
  - gxx=15
  - sysroot_linux-64=2.28
  - cmake>=3.28
  - ninja
  - ccache
  - pkg-config
  # product
  - cli11
  - cutlass>=4.3,<5
  - fmt
  - indicators
  - libboost-devel>=1.88
  - libcurl
  - libhiredis
  - libhwy>=1.3
  - libjpeg-turbo
  - libpng
  - libsentencepiece
  - libutf8proc
  - nlohmann_json
  - openssl
  - pcre2
  - prometheus-cpp
  - spdlog>=1.15
  - ucx
  - xxhash
  - zlib
  # C++ tests and benchmarks
  - benchmark
  - gmock
  - gtest
  - rapidcheck
