#include "harness.h"

#include <fmt/base.h>

#include <cstdint>
#include <cstdlib>

#include "base/files.h"
#include "support/temporary_directory.h"

namespace waybill::fuzz {

const std::filesystem::path& Folder() {
  static const TemporaryDirectory kFolder;
  return kFolder.path();
}

// Some file systems flush a file that is overwritten, but not a new one.
void PutFile(const std::filesystem::path& name, std::string_view bytes) {
  std::filesystem::remove(Folder() / name);
  if (!bytes.empty()) WriteFile(Folder() / name, bytes);
}

void Require(bool holds, std::string_view promise) {
  if (holds) return;
  fmt::println(stderr, "broken promise: {}", promise);
  std::abort();
}

}  // namespace waybill::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  waybill::fuzz::Run({reinterpret_cast<const char*>(data), size});
  return 0;
}
