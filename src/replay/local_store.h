#pragma once

#include <filesystem>
#include <mutex>
#include <string>

#include "replay/config.h"
#include "replay/layout.h"
#include "replay/store.h"

namespace waybill {

// Traces as .pdtensor files in <root>/<key>/, each with its record in <root>/.meta/<key>.json.
// A folder is filled under <root>/.tmp/ and then renamed, so it appears whole or not at all; its
// record appears just after it and goes just before it. Several servers may share one root.
class LocalStore : public Store {
 public:
  // Throws ConfigError if the root cannot be written, or a full-length trace would not fit a file.
  LocalStore(const ReplayConfig& config, const RoutingShape& shape);

  // Both refuse to touch a <root>/<key> that is anything but a folder of .pdtensor files.
  void Put(std::span<const Rollout> rollouts) override;
  void Erase(std::span<const std::string> keys) override;

 private:
  void PutOne(const std::string& key, const Rollout& rollout);
  void EraseOne(const std::string& key);
  void WriteLayers(const std::filesystem::path& file, const Trace& trace, size_t first,
                   size_t count) const;
  std::filesystem::path RecordPath(const std::string& key) const;

  const std::filesystem::path root_;
  const StoreLayout layout_;
  const std::string fill_;  // All padding is written from here, so none is built in memory.
  std::mutex renaming_;     // Keeps a folder and its record paired when two puts have one key.
};

}  // namespace waybill
