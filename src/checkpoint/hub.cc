#include "checkpoint/hub.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/files.h"
#include "checkpoint/byte_progress.h"
#include "checkpoint/http_client.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/safetensors.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr std::string_view kDraftFolder = "mtp/";  // Where -Paddle has the draft layer.
constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";
// The config comes last, so a snapshot that has it has the others.
constexpr std::array kSmallFiles = {"generation_config.json",
                                    "tokenizer.json",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "preprocessor_config.json",
                                    "processor_config.json",
                                    "chat_template.jinja",
                                    "hf_quant_config.json",
                                    kToolTemplate,
                                    kConfig};
// For a model without tokenizer.json.
constexpr std::array kSentencePieceFiles = {"tokenizer.model", "added_tokens.json"};

constexpr size_t kMaxListingBytes = 64 << 20;
constexpr int kMaxFruitlessAttempts = 3;
constexpr std::chrono::milliseconds kRetryPause(500);

// Whether `path` is up to `max_parts` plain names joined by slashes.
bool IsPlainPath(std::string_view path, int max_parts) {
  const size_t slash = path.find('/');
  if (slash == std::string_view::npos) return IsPlainName(path);
  return max_parts > 1 && IsPlainName(path.substr(0, slash)) &&
         IsPlainPath(path.substr(slash + 1), max_parts - 1);
}

// The files that OpenCheckpoint() would read, given the names of all files at the model's top.
// Where those include an index, it must be in `snapshot`.
std::set<std::string> WeightFiles(const fs::path& snapshot, const std::set<std::string>& files) {
  if (files.contains(kSingleFile)) return {kSingleFile};
  if (!files.contains(kIndexFile)) return {};
  std::set<std::string> weights;
  nlohmann::json index = ReadJsonFile(snapshot / kIndexFile);
  for (const nlohmann::json& shard : index["weight_map"]) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (!IsPlainName(name)) {
      throw FileError(fmt::format("{} names the shard {:?}, which is no plain file name",
                                  (snapshot / kIndexFile).string(), name));
    }
    weights.insert(name);
  }
  return weights;
}

bool IsComplete(const fs::path& snapshot, bool with_weights) {
  if (!fs::exists(snapshot / kConfig)) return false;
  if (!with_weights) return true;
  std::set<std::string> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(snapshot)) {
    if (entry.exists()) files.insert(entry.path().filename());
  }
  const std::set<std::string> weights = WeightFiles(snapshot, files);
  return !weights.empty() && std::ranges::includes(files, weights);
}

struct Listing {
  std::string commit;
  std::set<std::string> files;        // Those with plain names at the top, and kToolTemplate.
  std::set<std::string> draft_files;  // Those in kDraftFolder, whose name they start with.
};

struct RemoteFile {
  std::string url;
  std::string etag;
  uint64_t size = 0;
};

class Resolver {
 public:
  Resolver(std::string repository, HubOptions options)
      : repository_(std::move(repository)), options_(std::move(options)) {}

  fs::path Resolve() {
    if (settings_.offline) {
      if (const std::optional<fs::path> snapshot = FindCached()) return *snapshot;
      throw FileError(fmt::format(
          "{} is not a folder, and {} has no whole copy of its revision {}; unset HF_HUB_OFFLINE "
          "to download it",
          repository_, settings_.cache.string(), options_.revision));
    }
    try {
      return Update(List());
    } catch (const FileError& error) {
      const std::optional<fs::path> snapshot = FindCached();
      if (!snapshot) throw;
      spdlog::warn("using the cached {}, since {}", snapshot->string(), error.what());
      return *snapshot;
    }
  }

 private:
  std::optional<fs::path> FindCached() const {
    const std::optional<std::string> commit = cache_.FindCommit(options_.revision);
    if (!commit || !IsComplete(cache_.Snapshot(*commit), options_.weights)) return std::nullopt;
    return cache_.Snapshot(*commit);
  }

  Listing List() {
    std::string body;
    const HttpReply reply =
        http_.Get(fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, repository_,
                              PercentEncode(options_.revision)),
                  0, [&](uint64_t /*offset*/, std::string_view bytes) {
                    if (body.size() > kMaxListingBytes) ThrowNotAHub("a list of files");
                    body += bytes;
                  });
    if (!reply.Succeeded()) ThrowUnlisted(reply);
    Listing listing;
    try {
      const nlohmann::json model = nlohmann::json::parse(body);
      listing.commit = model.at("sha");
      for (const nlohmann::json& sibling : model.at("siblings")) {
        const std::string file = sibling.at("rfilename");
        if (IsPlainName(file) || file == kToolTemplate) listing.files.insert(file);
        if (file.starts_with(kDraftFolder) && IsPlainPath(file, 2) &&
            (file.ends_with(".json") || file.ends_with(".safetensors"))) {
          listing.draft_files.insert(file);
        }
      }
    } catch (const nlohmann::json::exception&) {
      ThrowNotAHub("a list of files");
    }
    if (!IsCommit(listing.commit)) ThrowNotAHub("a commit");
    return listing;
  }

  fs::path Update(const Listing& listing) {
    fs::path snapshot = cache_.Snapshot(listing.commit);
    if (!listing.files.contains(kConfig)) ThrowLacks(kConfig);
    for (const char* file : kSentencePieceFiles) {
      if (listing.files.contains(file) && !listing.files.contains("tokenizer.json")) {
        Fetch(listing.commit, file);
      }
    }
    for (const char* file : kSmallFiles) {
      if (listing.files.contains(file)) Fetch(listing.commit, file);
    }
    if (options_.weights) {
      if (listing.files.contains(kIndexFile)) Fetch(listing.commit, kIndexFile);
      const std::set<std::string> weights = WeightFiles(snapshot, listing.files);
      if (weights.empty()) ThrowLacks(fmt::format("weights in {} or {}", kSingleFile, kIndexFile));
      for (const std::string& file : listing.draft_files) Fetch(listing.commit, file);
      for (const std::string& file : weights) Fetch(listing.commit, file);
    }
    if (!IsCommit(options_.revision)) cache_.RememberCommit(options_.revision, listing.commit);
    return snapshot;
  }

  void Fetch(const std::string& commit, const std::string& file) {
    if (fs::exists(cache_.Snapshot(commit) / file)) return;
    const RemoteFile remote = Describe(commit, file);
    cache_.Add(commit, file, remote.etag, remote.size,
               [&](PartialBlob& blob) { Download(file, remote, blob); });
  }

  // The hub redirects to where a large file is stored, and describes it in x-linked headers.
  RemoteFile Describe(const std::string& commit, const std::string& file) {
    RemoteFile remote = {
        .url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, commit, file)};
    const HttpReply reply = http_.Head(remote.url);
    std::string size = reply.Header("x-linked-size");
    if (size.empty() && !reply.Succeeded()) ThrowUnfetched(file, reply);
    if (size.empty()) size = reply.Header("content-length");
    remote.etag = reply.Header("x-linked-etag");
    if (remote.etag.empty()) remote.etag = reply.Header("etag");
    if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
    std::erase(remote.etag, '"');
    if (!IsPlainName(remote.etag) ||
        std::from_chars(size.data(), size.data() + size.size(), remote.size).ec != std::errc()) {
      ThrowNotAHub("the size and ETag of " + file);
    }
    return remote;
  }

  void Download(const std::string& file, const RemoteFile& remote, PartialBlob& blob) {
    ByteProgress progress("Downloading", file, blob.size(), remote.size);
    const auto write = [&](uint64_t offset, std::string_view bytes) {
      if (offset + bytes.size() > remote.size) {
        blob.Clear();
        ThrowNotAHub(fmt::format("the {} bytes of {}", remote.size, file));
      }
      blob.Write(offset, bytes);
      progress.Advance(blob.size());
    };
    for (int fruitless = 0; blob.size() < remote.size;) {
      std::this_thread::sleep_for(fruitless * kRetryPause);
      const uint64_t before = blob.size();
      HttpReply reply = http_.Get(remote.url, before, write);
      fruitless = blob.size() > before ? 0 : fruitless + 1;
      if (fruitless < kMaxFruitlessAttempts) continue;
      if (reply.Succeeded())
        reply.failure = fmt::format("it ends at byte {} of {}", before, remote.size);
      ThrowUnfetched(file, reply);
    }
  }

  // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
  [[noreturn]] void ThrowUnlisted(const HttpReply& reply) const {
    if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
      throw FileError(fmt::format(
          "{} is not a folder, and {} has no such model at revision {} ({}); check the name, or "
          "set HF_TOKEN if it is private",
          repository_, settings_.endpoint, options_.revision, reply.Problem()));
    }
    throw FileError(fmt::format(
        "{} is not a folder, and {} cannot be reached ({}); check the network and HF_ENDPOINT",
        repository_, settings_.endpoint, reply.Problem()));
  }

  [[noreturn]] void ThrowUnfetched(const std::string& file, const HttpReply& reply) const {
    const bool gated = reply.status == 401 || reply.status == 403;
    throw FileError(fmt::format(
        "{} of {} cannot be downloaded ({}); {}", file, repository_, reply.Problem(),
        gated ? "accept the model's terms on the hub and set HF_TOKEN" : "run again to resume"));
  }

  [[noreturn]] void ThrowNotAHub(const std::string& wanted) const {
    throw FileError(fmt::format("{} sent something other than {} for {}; check HF_ENDPOINT",
                                settings_.endpoint, wanted, repository_));
  }

  [[noreturn]] void ThrowLacks(std::string_view what) const {
    throw FileError(fmt::format("{} has no {}; use a checkpoint in the format of transformers",
                                repository_, what));
  }

  std::string repository_;
  HubOptions options_;
  HubSettings settings_ = ReadHubSettings();
  HubCache cache_{settings_.cache, repository_};
  HttpClient http_{settings_.token};
};

}  // namespace

fs::path ResolveModel(const std::string& model, const HubOptions& options) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return model;
  if (fs::exists(status)) {
    throw FileError(fmt::format("{} is a file; name the folder that holds config.json", model));
  }
  if (!IsPlainPath(model, 2)) {
    throw FileError(
        fmt::format("cannot open the folder {:?} ({}), nor is it a hub name such as owner/model",
                    model, error.message()));
  }
  if (!IsPlainPath(options.revision, 8)) {
    throw FileError(
        fmt::format("--revision is {:?}; use a branch, a tag or a commit", options.revision));
  }
  try {
    return Resolver(model, options).Resolve();
  } catch (const fs::filesystem_error& fault) {
    throw FileError(fmt::format("cannot use {} ({}); make room or set HF_HUB_CACHE to elsewhere",
                                fault.path1().string(), fault.code().message()));
  }
}

}  // namespace waybill
