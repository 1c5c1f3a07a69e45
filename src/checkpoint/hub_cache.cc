#include "checkpoint/hub_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "base/files.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void ThrowUnwritable(const fs::path& path) {
  throw fs::filesystem_error("cannot write", path, std::error_code(errno, std::generic_category()));
}

int OpenOrCreate(const fs::path& path) {
  fs::create_directories(path.parent_path());
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
  if (descriptor < 0) ThrowUnwritable(path);
  return descriptor;
}

// Where the file system has no locks this does nothing, and processes write the same bytes to the
// same offsets.
class FileLock {
 public:
  explicit FileLock(const fs::path& path) : descriptor_(OpenOrCreate(path)) {
    if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    spdlog::warn("waiting for another download, which holds {}", path.string());
    flock(descriptor_, LOCK_EX);
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() { close(descriptor_); }

 private:
  int descriptor_;
};

// Readers see the old file or the new one, whole.
void ReplaceAtomically(const fs::path& path, const std::function<void(const fs::path&)>& create) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  create(temporary);
  fs::rename(temporary, path);
}

bool HasSize(const fs::path& path, uint64_t size) {
  std::error_code absent;
  return fs::file_size(path, absent) == size && !absent;
}

std::string FolderName(std::string_view repository) {
  std::string name = "models--";
  for (const char c : repository) name += c == '/' ? "--" : std::string(1, c);
  return name;
}

}  // namespace

bool IsPlainName(std::string_view name) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !name.empty() && name.size() <= 200 && name[0] != '.' &&
         std::ranges::all_of(name, is_plain);
}

bool IsCommit(std::string_view revision) {
  return revision.size() == 40 &&
         revision.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

PartialBlob::PartialBlob(fs::path path)
    : path_(std::move(path)),
      descriptor_(OpenOrCreate(path_)),
      size_(lseek(descriptor_, 0, SEEK_END)) {}

PartialBlob::~PartialBlob() { close(descriptor_); }

void PartialBlob::Write(uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0) ThrowUnwritable(path_);
    bytes.remove_prefix(count);
    offset += count;
  }
  size_ = std::max(size_, offset);
}

void PartialBlob::Clear() {
  if (ftruncate(descriptor_, 0) != 0) ThrowUnwritable(path_);
  size_ = 0;
}

void PartialBlob::Sync() {
  if (fdatasync(descriptor_) != 0) ThrowUnwritable(path_);
}

HubCache::HubCache(const fs::path& root, std::string_view repository)
    : folder_(root / FolderName(repository)), locks_(root / ".locks" / FolderName(repository)) {}

fs::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::optional<std::string> HubCache::FindCommit(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  const fs::path reference = folder_ / "refs" / revision;
  if (!fs::is_regular_file(reference)) return std::nullopt;
  const std::string commit = ReadTextFile(reference).substr(0, 40);
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

void HubCache::RememberCommit(const std::string& revision, const std::string& commit) const {
  if (FindCommit(revision) == commit) return;
  ReplaceAtomically(folder_ / "refs" / revision,
                    [&](const fs::path& path) { WriteFile(path, commit); });
}

void HubCache::Add(const std::string& commit, const std::string& file, const std::string& etag,
                   uint64_t size, const std::function<void(PartialBlob&)>& download) const {
  const FileLock lock(locks_ / (etag + ".lock"));
  const fs::path blob = folder_ / "blobs" / etag;
  if (!HasSize(blob, size)) {
    const fs::path incomplete = blob.string() + ".incomplete";
    PartialBlob partial(incomplete);
    if (partial.size() > size) partial.Clear();
    download(partial);
    partial.Sync();
    if (!HasSize(blob, size)) fs::rename(incomplete, blob);
  }
  ReplaceAtomically(Snapshot(commit) / file, [&](const fs::path& path) {
    fs::create_symlink(blob.lexically_relative(path.parent_path()), path);
  });
}

}  // namespace waybill
