#pragma once

#include <filesystem>

namespace waybill {

// share/waybill beside the running program's bin/, in a build folder as in a bundle.
inline std::filesystem::path SharedDataFolder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
         "share/waybill";
}

}  // namespace waybill
