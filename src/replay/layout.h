#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "replay/config.h"
#include "replay/rollout.h"
#include "replay/trace.h"

namespace waybill {

// A little-endian integer type that ids are stored as.
struct IdType {
  std::string_view name;        // As NumPy has it,
  std::string_view descriptor;  // and its short form.
  size_t bytes = 0;
};

// FastDeploy's arrangement of a stored trace: one [row][top_k] array for each MoE layer. Redis has
// no FastDeploy readers to serve, so there the options do not apply and ids stay as they are held.
class StoreLayout {
 public:
  // Every byte of a padding row. An id made of it is -1, 255 or 65535.
  static constexpr char kFillByte = '\xff';

  StoreLayout(const ReplayConfig& config, RoutingShape shape);

  const IdType& id_type() const { return id_type_; }
  // Whether the layers make one object, in order, rather than one each.
  bool fused() const { return fused_; }

  // With the padding.
  size_t StoredRows(const Trace& trace) const;
  // The real rows of one MoE layer; PaddingBytes() of kFillByte follow them.
  std::string EncodeLayer(const Trace& trace, size_t moe_layer) const;
  size_t PaddingBytes(const Trace& trace) const;

  // The JSON record that tells how to read a stored trace, and what it is the trace of.
  std::string Metadata(const Rollout& rollout) const;

 private:
  RoutingShape shape_;
  IdType id_type_;
  bool fused_;
  bool padded_;
};

// Adds the ids as they are held: uint16, [row][moe_layer][top_k].
void AppendIds(const Trace& trace, std::string& bytes);

}  // namespace waybill
