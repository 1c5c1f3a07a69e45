// What passes between a front and its ranks.
#pragma once

#include <optional>
#include <vector>

#include "base/wire.h"
#include "engine/engine.h"

namespace waybill {

// Ids are the front's.
struct Order {
  enum class Kind : uint8_t { kSubmit, kAbort, kHold, kAdmit, kDismiss };

  Kind kind = Kind::kDismiss;
  RequestId id = 0;
  std::optional<Request> request;
};

struct RankReport {
  std::vector<Update> updates;
  EngineStats stats;                   // No older than the updates.
  std::vector<int64_t> expert_tokens;  // Empty if there is no news of them.
};

template <>
struct wire::Codec<Image> {
  static void Put(std::string& out, const Image& image) { wire::Put(out, image.bitmap()); }
  static Image Take(std::string_view& in) { return Image(wire::Take<Bitmap>(in)); }
};

template <>
struct wire::Codec<Trace> {
  static void Put(std::string& out, const Trace& trace) {
    wire::Put<uint32_t>(out, trace.moe_layers());
    wire::Put<uint32_t>(out, trace.top_k());
    wire::Put(out, trace.Flatten());
  }

  static Trace Take(std::string_view& in) {
    const size_t moe_layers = wire::Take<uint32_t>(in);
    const size_t top_k = wire::Take<uint32_t>(in);
    const auto ids = wire::Take<std::vector<ExpertId>>(in);
    if (moe_layers == 0 && top_k == 0 && ids.empty()) return {};
    Expect(moe_layers > 0 && top_k > 0 && ids.size() % (moe_layers * top_k) == 0);
    Trace trace(moe_layers, top_k);
    trace.Append(ids);
    return trace;
  }
};

}  // namespace waybill
