// Runs one test on each back end. A program that includes this links waybill_cpu and waybill_cuda.
//
//   class HeadTest : public BackendTest {};
//   INSTANTIATE_TEST_SUITE_P(, HeadTest, EachBackend(), BackendName());
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>

#include "cpu/cpu.h"
#include "cuda/cuda_backend.h"

namespace waybill {

enum class Backend { kCpu, kCuda };

inline void PrintTo(Backend backend, std::ostream* out) {
  *out << (backend == Backend::kCpu ? "cpu" : "cuda");
}

inline auto EachBackend() { return testing::Values(Backend::kCpu, Backend::kCuda); }

// Ends each test's name in /cpu or /cuda.
using BackendName = testing::PrintToStringParamName;

// Why this machine cannot run the back end; empty if it can.
inline std::string Obstacle(Backend backend) {
  return backend == Backend::kCuda ? cuda::Probe().obstacle : "";
}

// Two threads divide work as more would, and leave room for other tests.
inline std::unique_ptr<Device> MakeDevice(Backend backend) {
  return backend == Backend::kCuda ? cuda::MakeDevice() : cpu::MakeDevice({.threads = 2});
}

// Skips where the back end cannot run. The device is made at its first use.
template <class Parameter>
class DeviceFixture : public testing::TestWithParam<Parameter> {
 protected:
  virtual Backend backend() const = 0;

  void SetUp() override {
    if (const std::string obstacle = Obstacle(backend()); !obstacle.empty()) {
      GTEST_SKIP() << obstacle;
    }
  }

  Device& device() {
    if (!device_) device_ = MakeDevice(backend());
    return *device_;
  }

 private:
  std::unique_ptr<Device> device_;
};

class BackendTest : public DeviceFixture<Backend> {
 protected:
  Backend backend() const override { return GetParam(); }
};

}  // namespace waybill
