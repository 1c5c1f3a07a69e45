#include "support/safetensors_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/files.h"

namespace waybill {

std::string SafetensorsBytes(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(header)
      .append(data);
}

void WriteSafetensors(const std::filesystem::path& path, const FloatTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(tensor.values.data()),
                tensor.values.size() * sizeof(float));
    header += fmt::format(R"(,"{}":{{"dtype":"F32","shape":{},"data_offsets":[{},{}]}})", name,
                          tensor.shape, begin, data.size());
  }
  header += header.size() % 2 == 0 ? "}" : "} ";
  WriteFile(path, SafetensorsBytes(header, data));
}

}  // namespace waybill
