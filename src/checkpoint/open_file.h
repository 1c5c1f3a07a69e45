#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace waybill {

// A regular file that is read in pieces, by any number of threads. It is not mapped, so another
// process that cuts it short causes an error and never a SIGBUS. Deleting it has no effect.
class OpenFile {
 public:
  // Follows links. Throws FileError.
  explicit OpenFile(const std::filesystem::path& path) : OpenFile(path, path) {}
  // Once it is open, path() and messages give `shown`.
  OpenFile(const std::filesystem::path& path, std::filesystem::path shown);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return version_.size; }

  // Requires bytes within size(). Throws FileError, also if the file was written since it opened.
  void Read(uint64_t offset, std::span<std::byte> bytes) const;

 private:
  struct Version {
    bool regular = false;
    uint64_t size = 0;
    std::chrono::nanoseconds written = {};

    bool operator==(const Version&) const = default;
  };

  Version CurrentVersion() const;

  std::filesystem::path path_;
  int descriptor_;
  Version version_;
};

}  // namespace waybill
