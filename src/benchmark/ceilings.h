// The best that a device has been seen to do, and the least time that work could then take.
#pragma once

#include <map>
#include <vector>

#include "benchmark/report.h"
#include "device/device.h"

namespace waybill {

class Ceilings {
 public:
  // Measures the rate of reading memory, and of multiplying in bf16 and in each element type that
  // `quantization` gives activations. `device` must outlive this.
  Ceilings(Device& device, bool on_gpu, const Quantization& quantization);

  // The longer of the time to read and the time to multiply.
  double Seconds(double bytes, double flops, Element activation = Element::kBf16) const;
  // For `rows` in all through `used` of the shape's matrices. 0 for an empty shape.
  double Seconds(const MatrixShape& shape, double rows, double used = 1) const;

  std::vector<Figure> figures() const;

 private:
  const Device& device_;
  double bytes_per_second_;
  std::map<Element, double> flops_per_second_;
};

}  // namespace waybill
