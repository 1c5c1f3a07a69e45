#include "replay/local_store.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "base/files.h"
#include "replay/pdtensor.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

// Large enough to take few system calls, small enough to stay in a core's cache.
constexpr size_t kFillBytes = size_t{256} << 10;

[[noreturn]] void Fail(std::string_view action, const fs::path& path,
                       std::error_code error = {errno, std::generic_category()}) {
  throw FileError(fmt::format("cannot {} {}: {}", action, path.string(), error.message()));
}

void MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) Fail("create", path, error);
}

void RemoveFile(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  if (error) Fail("remove", path, error);
}

void Rename(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) Fail("rename a trace to", to);
}

// A folder of one operation's own, removed with whatever the operation leaves in it.
class Scratch {
 public:
  explicit Scratch(const fs::path& root) {
    MakeFolder(root / ".tmp");  // Each time, since a trainer may empty the root between steps.
    std::string name = root / ".tmp" / "XXXXXX";
    if (mkdtemp(name.data()) == nullptr) Fail("write in", root / ".tmp");
    path_ = name;
  }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  fs::path operator/(std::string_view name) const { return path_ / name; }

 private:
  fs::path path_;
};

// Throws if something else is there: a client chose the name, and the root may hold other work.
bool TraceExists(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (status.type() == fs::file_type::not_found) return false;
  bool is_trace = fs::is_directory(status);
  if (is_trace) {
    for (const fs::directory_entry& entry : fs::directory_iterator(path, error)) {
      is_trace = is_trace && entry.path().extension() == ".pdtensor" && !entry.is_directory(error);
    }
  }
  if (error) Fail("read", path, error);
  if (is_trace) return true;
  throw FileError(fmt::format("{} exists and is not a routing trace; move it or use another id",
                              path.string()));
}

// Leaves the old folder in `scratch`.
void Replace(const fs::path& target, const fs::path& fresh, const Scratch& scratch) {
  if (renameat2(AT_FDCWD, fresh.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) return;
  // NFS and its like cannot exchange. There the key is absent for a moment, but never partial.
  Rename(target, scratch / "old");
  Rename(fresh, target);
}

}  // namespace

LocalStore::LocalStore(const ReplayConfig& config, const RoutingShape& shape)
    : root_(fs::absolute(config.local_store_dir)),
      layout_(config, shape),
      fill_(kFillBytes, StoreLayout::kFillByte) {
  const size_t largest = Product(layout_.fused() ? shape.moe_layers.size() : 1, shape.max_model_len,
                                 shape.top_k, layout_.id_type().bytes);
  if (largest > kMaxPdtensorBytes) {
    throw ConfigError(
        fmt::format("--max-model-len is {}, so a routing trace can take {} bytes, but a .pdtensor "
                    "file holds under 4 GiB; lower it, or turn use_fused_put off",
                    shape.max_model_len, largest));
  }
  try {
    const Scratch probe(root_);
  } catch (const FileError& error) {
    throw ConfigError(fmt::format(
        "--routing-replay-config: {}; set \"local_store_dir\" to a folder that can be written",
        error.what()));
  }
}

void LocalStore::Put(std::span<const Rollout> rollouts) {
  for (const Rollout& rollout : rollouts) PutOne(StoreKey(rollout.id, rollout.choice), rollout);
}

void LocalStore::Erase(std::span<const std::string> keys) {
  for (const std::string& key : keys) EraseOne(key);
}

void LocalStore::PutOne(const std::string& key, const Rollout& rollout) {
  const Scratch scratch(root_);
  const fs::path folder = scratch / "trace";
  const Trace& trace = rollout.trace;
  MakeFolder(folder);
  if (layout_.fused()) {
    WriteLayers(folder / (key + ".pdtensor"), trace, 0, trace.moe_layers());
  } else {
    for (size_t layer = 0; layer < trace.moe_layers(); ++layer) {
      WriteLayers(folder / fmt::format("layer_{}.pdtensor", layer), trace, layer, 1);
    }
  }
  WriteFile(scratch / "record", layout_.Metadata(rollout));
  MakeFolder(RecordPath(key).parent_path());

  const std::scoped_lock lock(renaming_);
  const bool replacing = TraceExists(root_ / key);
  RemoveFile(RecordPath(key));
  if (replacing) {
    Replace(root_ / key, folder, scratch);
  } else {
    Rename(folder, root_ / key);
  }
  Rename(scratch / "record", RecordPath(key));
}

void LocalStore::EraseOne(const std::string& key) {
  const Scratch scratch(root_);
  const std::scoped_lock lock(renaming_);
  const bool exists = TraceExists(root_ / key);
  RemoveFile(RecordPath(key));
  if (exists) Rename(root_ / key, scratch / "old");
}

void LocalStore::WriteLayers(const fs::path& file, const Trace& trace, size_t first,
                             size_t count) const {
  std::vector<size_t> shape = {layout_.StoredRows(trace), trace.top_k()};
  if (layout_.fused()) shape.insert(shape.begin(), count);
  std::ofstream out(file, std::ios::binary);
  out << PdtensorHeader(shape, layout_.id_type());
  for (size_t layer = first; layer < first + count && out; ++layer) {
    out << layout_.EncodeLayer(trace, layer);
    for (size_t left = layout_.PaddingBytes(trace); left > 0; left -= std::min(left, kFillBytes)) {
      out << std::string_view(fill_).substr(0, left);
    }
  }
  out << kPdtensorFooter;
  out.close();
  if (!out) Fail("write", file);
}

fs::path LocalStore::RecordPath(const std::string& key) const {
  return root_ / ".meta" / (key + ".json");
}

}  // namespace waybill
