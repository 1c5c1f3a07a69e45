// The best that a device has been seen to do, and the least time that work could then take.
#pragma once

#include <map>
#include <vector>

#include "benchmark/report.h"
#include "device/device.h"
#include "engine/options.h"
#include "model/config.h"

namespace waybill {

// What some work must read and multiply, and the least time for it.
struct Cost {
  double bytes = 0;
  double flops = 0;
  double seconds = 0;

  friend Cost operator+(const Cost& a, const Cost& b) {
    return {a.bytes + b.bytes, a.flops + b.flops, a.seconds + b.seconds};
  }
  friend Cost operator*(double times, const Cost& a) {
    return {times * a.bytes, times * a.flops, times * a.seconds};
  }
};

class Ceilings {
 public:
  // Measures the rate of reading memory, and of multiplying in bf16 and in each element type that
  // the model gives activations. `device`, which `options` chose, must outlive this.
  Ceilings(Device& device, bool on_gpu, const EngineOptions& options, const ModelConfig& model);

  // Measures the same rates again. Requires the CPU.
  void MeasureCpu(const EngineOptions& options);

  // Its time is the longer of that to read and that to multiply.
  Cost Of(double bytes, double flops, const Scheme& scheme = {}) const;
  // For `rows` in all through `used` of the shape's matrices. Nothing for an empty shape.
  Cost Of(const MatrixShape& shape, double rows, double used = 1) const;

  std::vector<Figure> figures() const;

 private:
  const Device& device_;
  double bytes_per_second_;
  // By the activations' type. kInt4, if present, is for int4 weights with int8 activations.
  std::map<Element, double> flops_per_second_;
};

}  // namespace waybill
