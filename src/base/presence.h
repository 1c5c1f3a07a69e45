#pragma once

#include <filesystem>
#include <system_error>

namespace waybill {

// Whether to read an optional file. Unlike exists(), it is true of a dangling link and of a path
// that cannot be searched, so that reading names the fault and no default takes its place.
inline bool IsPresent(const std::filesystem::path& path) {
  std::error_code ignored;
  return symlink_status(path, ignored).type() != std::filesystem::file_type::not_found;
}

}  // namespace waybill
