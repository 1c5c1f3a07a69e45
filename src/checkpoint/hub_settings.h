#pragma once

#include <filesystem>
#include <string>

namespace waybill {

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  // Without a final slash.
  std::string token;     // Empty if there is none.
  bool offline = false;
};

// Reads the environment as `huggingface_hub` does. Throws FileError.
HubSettings ReadHubSettings();

}  // namespace waybill
