#include "server/json/unknown_fields.h"

#include <spdlog/spdlog.h>

namespace waybill {

void UnknownFields::Log(const JsonObject& object) {
  constexpr size_t kMaxNames = 256;
  for (const JsonField& field : object.Unread(kMaxNames)) {
    const std::lock_guard lock(mutex_);
    if (logged_.size() < kMaxNames && logged_.insert(field.name()).second) {
      spdlog::warn("ignoring the unknown request field {:?}", field.name());
    }
  }
}

}  // namespace waybill
