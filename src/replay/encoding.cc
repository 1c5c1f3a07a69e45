#include "replay/encoding.h"

#include <fmt/format.h>

#include <array>
#include <boost/beast/core/detail/base64.hpp>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "base/errors.h"
#include "replay/layout.h"
#include "replay/npy.h"
#include "replay/rollout.h"

namespace waybill {
namespace {

Trace CheckedRowsFrom(const Trace& trace, size_t start, const RoutingShape& shape) {
  Trace rows(trace.moe_layers(), trace.top_k());
  for (size_t row = start; row < trace.rows(); ++row) rows.Append(trace.Row(row));
  try {
    CheckRows(rows, start, shape);
  } catch (const Error& error) {
    throw Error(fmt::format("the routing trace is faulty: counting from token {}, {}", start,
                            error.what()));
  }
  return rows;
}

// [row][layers][top_k], where MoE layer i is layer places[i] and every other holds zeros.
template <typename Id>
std::string Spread(const Trace& trace, std::span<const int> places, size_t layers) {
  const size_t rows = trace.rows();
  const size_t top_k = trace.top_k();
  std::string bytes(rows * layers * top_k * sizeof(Id), '\0');
  for (size_t row = 0; row < rows; ++row) {
    const ExpertId* next = trace.Row(row).data();
    for (const int layer : places) {
      char* const cell = &bytes[(row * layers + layer) * top_k * sizeof(Id)];
      for (size_t k = 0; k < top_k; ++k) {
        const auto id = static_cast<Id>(*next++);
        std::memcpy(cell + k * sizeof id, &id, sizeof id);
      }
    }
  }
  return bytes;
}

}  // namespace

std::string EncodeTrace(const Trace& trace, size_t start, const RoutingShape& shape,
                        TraceEncoding encoding) {
  const Trace rows = CheckedRowsFrom(trace, start, shape);
  if (encoding == TraceEncoding::kFastDeploy) {
    std::vector<int> in_order(rows.moe_layers());
    std::iota(in_order.begin(), in_order.end(), 0);
    return QuotedBase64(Spread<int64_t>(rows, in_order, in_order.size()));
  }
  const size_t layers = shape.layers;
  if (encoding == TraceEncoding::kSglang) {
    return QuotedBase64(Spread<int32_t>(rows, shape.moe_layers, layers));
  }

  // By the model, not by the ids at hand: a trainer's batch needs one type.
  const bool narrow = shape.experts <= 256 && !shape.positions;
  const IdType type = narrow ? IdType{"uint8", "|u1", 1} : IdType{"uint16", "<u2", 2};
  const std::string bytes = narrow ? Spread<uint8_t>(rows, shape.moe_layers, layers)
                                   : Spread<uint16_t>(rows, shape.moe_layers, layers);
  if (encoding == TraceEncoding::kVllm) {
    return QuotedBase64(NpyHeader(std::array{rows.rows(), layers, rows.top_k()}, type) + bytes);
  }
  // "data" comes first, because a client cuts it out of the reply by searching for it there.
  return fmt::format(R"({{"data":{},"shape":[{},{},{}],"start":{},"dtype":"{}"}})",
                     QuotedBase64(bytes), rows.rows(), layers, rows.top_k(), start, type.name);
}

std::string QuotedBase64(std::string_view bytes) {
  namespace base64 = boost::beast::detail::base64;
  std::string text(base64::encoded_size(bytes.size()) + 2, '"');
  base64::encode(&text[1], bytes.data(), bytes.size());
  return text;
}

}  // namespace waybill
