#include "checkpoint/open_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/errors.h"
#include "base/files.h"

namespace waybill {

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
OpenFile::OpenFile(const std::filesystem::path& path, std::filesystem::path shown)
    : path_(std::move(shown)), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) ThrowUnreadable(path, errno);
  version_ = CurrentVersion();
  if (version_.regular) return;
  close(descriptor_);
  throw FileError(fmt::format("{} is not a regular file; download it again", path_.string()));
}

OpenFile::~OpenFile() { close(descriptor_); }

void OpenFile::Read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count == 0) break;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) ThrowUnreadable(path_, errno);
    bytes = bytes.subspan(count);
    offset += count;
  }
  if (bytes.empty() && CurrentVersion() == version_) return;
  throw FileError(fmt::format("{} changed while it was read; load it again once it is complete",
                              path_.string()));
}

OpenFile::Version OpenFile::CurrentVersion() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) return {};
  return {S_ISREG(status.st_mode), static_cast<uint64_t>(status.st_size),
          std::chrono::seconds(status.st_mtim.tv_sec) +
              std::chrono::nanoseconds(status.st_mtim.tv_nsec)};
}

}  // namespace waybill
