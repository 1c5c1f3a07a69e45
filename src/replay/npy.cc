#include "replay/npy.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace waybill {

std::string NpyHeader(std::span<const size_t, 3> shape, const IdType& type) {
  using namespace std::string_literals;
  const std::string fields =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}", type.descriptor,
                  fmt::join(shape, ", "));
  // Version 1.0, then the length of the rest, 118, so that the data starts at byte 128.
  return "\x93NUMPY\x01\x00\x76\x00"s + fmt::format("{:<117}\n", fields);
}

}  // namespace waybill
