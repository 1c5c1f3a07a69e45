#include "checkpoint/memory_file.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/errors.h"

namespace waybill {
namespace {

[[noreturn]] void ThrowNoRoom() {
  throw FileError(fmt::format("cannot hold the tensors in memory: {}; send fewer at a time",
                              std::generic_category().message(errno)));
}

}  // namespace

MemoryFile::MemoryFile() : descriptor_(memfd_create("waybill-tensors", MFD_CLOEXEC)) {
  if (descriptor_ < 0) ThrowNoRoom();
}

MemoryFile::~MemoryFile() { close(descriptor_); }

void MemoryFile::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) ThrowNoRoom();
    bytes.remove_prefix(count);
    size_ += count;
  }
}

std::shared_ptr<const OpenFile> MemoryFile::Open(std::string_view shown) const {
  return std::make_shared<const OpenFile>(fmt::format("/proc/self/fd/{}", descriptor_), shown);
}

}  // namespace waybill
