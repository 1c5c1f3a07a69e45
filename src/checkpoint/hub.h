#pragma once

#include <filesystem>
#include <string>

namespace waybill {

struct HubOptions {
  std::string revision = "main";  // A branch, a tag or a commit.
  bool weights = true;            // False fetches only the config, tokenizer and chat template.
};

// The folder that holds `model`: `model` itself if it is a folder, else a snapshot of the Hugging
// Face repository of that name, in the cache that `huggingface_hub` uses. Downloads what the cache
// lacks, with progress on stderr, and makes do with the cache when the hub cannot be reached.
// Follows HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE. Any number of processes
// may call this at once. Throws FileError.
std::filesystem::path ResolveModel(const std::string& model, const HubOptions& options = {});

}  // namespace waybill
