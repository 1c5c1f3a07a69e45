#pragma once

#include <mutex>
#include <set>
#include <string>

#include "server/json/fields.h"

namespace waybill {

// Logs each ignored field's name once, up to a bound. Thread-safe.
class UnknownFields {
 public:
  // Call it after reading every field that is known.
  void Log(const JsonObject& object);

 private:
  std::mutex mutex_;
  std::set<std::string> logged_;
};

}  // namespace waybill
