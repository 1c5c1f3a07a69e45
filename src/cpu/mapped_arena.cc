#include "cpu/mapped_arena.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/errors.h"
#include "cpu/host_limits.h"

namespace waybill::cpu {
namespace {

[[noreturn]] void ThrowShortOfMemory(ArenaTag tag, size_t bytes, std::string_view reason) {
  std::string_view purpose = "the weights";
  std::string_view remedy = "use a smaller model, or --quantization w4a8";
  if (tag == ArenaTag::kCache) {
    purpose = "the KV cache";
    remedy = "lower --max-total-tokens";
  } else if (tag == ArenaTag::kScratch) {
    purpose = "a step";
    remedy = "lower --max-num-batched-tokens or --max-num-seqs";
  }
  throw ConfigError(fmt::format("cannot get {} MiB of memory for {} ({}); {}", bytes >> 20, purpose,
                                reason, remedy));
}

size_t MappedBytes(size_t bytes) { return std::max<size_t>(bytes, 1); }

std::byte* Map(ArenaTag tag, size_t bytes) {
  // Weights are written at once. The other arenas fill with use, so their bound is looser.
  const MemoryInfo memory = UsableMemory();
  const size_t room = tag == ArenaTag::kWeights ? memory.free : memory.total;
  if (bytes > room) ThrowShortOfMemory(tag, bytes, fmt::format("there are {} MiB", room >> 20));

  void* data = mmap(nullptr, MappedBytes(bytes), PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) ThrowShortOfMemory(tag, bytes, std::generic_category().message(errno));
  // Only a hint. Scratch memory is used in patches, which huge pages would round up.
  if (tag != ArenaTag::kScratch) madvise(data, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

}  // namespace

MappedArena::MappedArena(ArenaTag tag, size_t bytes) : data_(Map(tag, bytes)), size_(bytes) {}

MappedArena::~MappedArena() { munmap(data_, MappedBytes(size_)); }

void MappedArena::Release(bool keep) {
  // Locked pages cannot be dropped.
  if (!keep && madvise(data_, size_, MADV_DONTNEED) != 0) std::fill_n(data_, size_, std::byte{0});
}

}  // namespace waybill::cpu
