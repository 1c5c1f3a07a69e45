// One repository in the cache of `huggingface_hub`:
//
//   models--OWNER--NAME/blobs/ETAG             a file's bytes
//   models--OWNER--NAME/snapshots/COMMIT/FILE  a link to its blob
//   models--OWNER--NAME/refs/REVISION          the commit that a branch or tag last meant
//   .locks/models--OWNER--NAME/ETAG.lock       held by whoever writes that blob
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace waybill {

// Whether `name` is safe as one component of a path: letters, digits, and `-_.` but no first dot.
bool IsPlainName(std::string_view name);
bool IsCommit(std::string_view revision);

// A blob on its way into the cache, which keeps what an earlier process left of it.
class PartialBlob {
 public:
  explicit PartialBlob(std::filesystem::path path);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  uint64_t size() const { return size_; }
  // Requires offset <= size().
  void Write(uint64_t offset, std::string_view bytes);
  void Clear();
  void Sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
  uint64_t size_;
};

// Requires plain names throughout, except that the repository and a revision may join several with
// slashes. Methods throw FileError or std::filesystem::filesystem_error.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string_view repository);

  std::filesystem::path Snapshot(const std::string& commit) const;

  std::optional<std::string> FindCommit(const std::string& revision) const;
  void RememberCommit(const std::string& revision, const std::string& commit) const;

  // Links `file` into the snapshot. Unless its blob is there, first has `download` complete it,
  // while other processes that want the same blob wait.
  void Add(const std::string& commit, const std::string& file, const std::string& etag,
           uint64_t size, const std::function<void(PartialBlob&)>& download) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace waybill
