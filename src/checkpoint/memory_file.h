#pragma once

#include <memory>
#include <string_view>

#include "checkpoint/open_file.h"

namespace waybill {

// Bytes that came in messages, made into a file so that they are read as a checkpoint's are. Every
// method throws FileError.
class MemoryFile {
 public:
  MemoryFile();
  ~MemoryFile();
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  void Append(std::string_view bytes);
  uint64_t size() const { return size_; }

  // After the last Append(). The result may outlive this, and messages call it `shown`.
  std::shared_ptr<const OpenFile> Open(std::string_view shown) const;

 private:
  int descriptor_;
  uint64_t size_ = 0;
};

}  // namespace waybill
