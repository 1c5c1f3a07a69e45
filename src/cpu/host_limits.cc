#include "cpu/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace waybill::cpu {
namespace {

namespace fs = std::filesystem;

// Empty for "max", -1 and whatever else sets no limit.
std::optional<size_t> ParseCount(std::string_view word) {
  size_t count = 0;
  const auto result = std::from_chars(word.data(), word.data() + word.size(), count);
  return result.ec == std::errc() ? std::optional(count) : std::nullopt;
}

std::optional<size_t> ReadCount(const fs::path& path, int word_index = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= word_index; ++i) {
    if (!(file >> word)) return std::nullopt;
  }
  return ParseCount(word);
}

std::optional<size_t> ReadCountAfter(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (word == key && file >> word) return ParseCount(word);
  }
  return std::nullopt;
}

// The folders of the groups that this process is in, from the top. A container may see its own
// group at the top, and none of the rest.
std::vector<fs::path> GroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, names, group; std::getline(file, id, ':') &&
                                     std::getline(file, names, ':') && std::getline(file, group);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!names.empty()) {
      if (("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folder /= name);
  }
  return folders;
}

size_t AffinityCores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::thread::hardware_concurrency();
}

struct MemoryFiles {
  const char *limit, *usage, *active_cache, *inactive_cache;
};

constexpr MemoryFiles kMemoryFiles[] = {
    {"memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
};

void ApplyLimit(const fs::path& folder, const MemoryFiles& files, MemoryInfo& memory) {
  const std::optional<size_t> limit = ReadCount(folder / files.limit);
  if (!limit) return;
  const size_t usage = ReadCount(folder / files.usage).value_or(0);
  const size_t cache = ReadCountAfter(folder / "memory.stat", files.active_cache).value_or(0) +
                       ReadCountAfter(folder / "memory.stat", files.inactive_cache).value_or(0);
  const size_t held = usage - std::min(usage, cache);
  memory.total = std::min(memory.total, *limit);
  memory.free = std::min(memory.free, *limit - std::min(*limit, held));
}

}  // namespace

int UsableCores(const fs::path& root) {
  size_t cores = AffinityCores();
  const auto apply = [&](std::optional<size_t> quota, std::optional<size_t> period) {
    if (quota && period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const fs::path& folder : GroupFolders(root, "cpu")) {
    apply(ReadCount(folder / "cpu.max"), ReadCount(folder / "cpu.max", 1));
    apply(ReadCount(folder / "cpu.cfs_quota_us"), ReadCount(folder / "cpu.cfs_period_us"));
  }
  return std::max(static_cast<int>(cores), 1);
}

MemoryInfo UsableMemory(const fs::path& root) {
  const auto read_bytes = [&](std::string_view key, int fallback) {
    const std::optional<size_t> kibibytes = ReadCountAfter(root / "proc/meminfo", key);
    return kibibytes ? *kibibytes * 1024 : Product(sysconf(fallback), sysconf(_SC_PAGESIZE));
  };
  MemoryInfo memory = {.total = read_bytes("MemTotal:", _SC_PHYS_PAGES),
                       .free = read_bytes("MemAvailable:", _SC_AVPHYS_PAGES)};
  for (const fs::path& folder : GroupFolders(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) ApplyLimit(folder, files, memory);
  }
  return memory;
}

}  // namespace waybill::cpu
