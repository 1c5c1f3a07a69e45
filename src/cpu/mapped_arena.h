#pragma once

#include "device/device.h"

namespace waybill::cpu {

// Anonymous memory, whose pages cost nothing until they are written.
class MappedArena final : public Arena {
 public:
  // Throws ConfigError if memory is short.
  MappedArena(ArenaTag tag, size_t bytes);
  MappedArena(const MappedArena&) = delete;
  MappedArena& operator=(const MappedArena&) = delete;
  ~MappedArena() override;

  std::byte* data() const override { return data_; }
  size_t size() const override { return size_; }
  // What is kept stays where it is, since that is host memory.
  void Release(bool keep) override;
  void Restore() override {}

 private:
  std::byte* data_;
  size_t size_;
};

}  // namespace waybill::cpu
