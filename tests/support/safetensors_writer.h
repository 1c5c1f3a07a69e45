#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace waybill {

struct FloatTensor {
  std::vector<int64_t> shape;
  std::vector<float> values;
};
using FloatTensors = std::map<std::string, FloatTensor>;

// The bytes of a file with any header, right or wrong.
std::string SafetensorsBytes(std::string_view header, std::string_view data);

// As F32, behind a header of odd length, so that no value is aligned in the file.
void WriteSafetensors(const std::filesystem::path& path, const FloatTensors& tensors);

}  // namespace waybill
