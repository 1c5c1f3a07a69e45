// The Hopper back end's only public header. It exists in builds without CUDA too.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "device/device.h"

namespace waybill::cuda {

struct Availability {
  bool gpu_present = false;
  std::string obstacle;  // Why MakeDevice() would fail, with the remedy; empty if it would not.
  int gpus = 0;          // Those of CUDA_VISIBLE_DEVICES, if CUDA can start.
};

Availability Probe();

// What Probe() says of a card with that name and compute capability. Only in builds with CUDA.
std::string ObstacleOnCard(std::string_view name, int major, int minor);

// No option changes a bit of any result.
struct Options {
  bool graphs = true;
  int gpu = 0;  // Among those of CUDA_VISIBLE_DEVICES, modulo their number. One for a process.
};

// Throws ConfigError with Probe()'s obstacle.
std::unique_ptr<Device> MakeDevice(const Options& options = {});

// Needs no GPU. Null in a build without CUDA.
std::unique_ptr<Sizing> MakeSizing();

}  // namespace waybill::cuda
