#include "replay/layout.h"

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

namespace waybill {
namespace {

static_assert(std::endian::native == std::endian::little, "ids are stored as they lie in memory");

// Changes when a reader of the last version would misread the record or the arrays.
constexpr int kFormatVersion = 1;

bool FollowsFastDeploy(const ReplayConfig& config) {
  return config.routing_store_type != StoreType::kRedis;
}

IdType ChooseIdType(const ReplayConfig& config, const RoutingShape& shape) {
  if (FollowsFastDeploy(config)) {
    if (shape.positions) return {"int64", "<i8", 8};
    if (config.routing_dtype == RoutingDtype::kInt32) return {"int32", "<i4", 4};
    if (shape.experts + shape.shared_experts < 255) return {"uint8", "|u1", 1};
  }
  return {"uint16", "<u2", 2};
}

template <typename Stored>
std::string EncodeLayerAs(const Trace& trace, size_t moe_layer) {
  const size_t rows = trace.rows();
  std::string bytes(rows * trace.top_k() * sizeof(Stored), '\0');
  char* out = bytes.data();
  for (size_t row = 0; row < rows; ++row) {
    for (const ExpertId id : trace.Row(row).subspan(moe_layer * trace.top_k(), trace.top_k())) {
      const auto stored = static_cast<Stored>(id);
      std::memcpy(out, &stored, sizeof stored);
      out += sizeof stored;
    }
  }
  return bytes;
}

// CRC-32, because a trainer can check it with Python's standard library alone.
uint32_t HashTokens(const std::vector<TokenId>& tokens) {
  boost::crc_32_type crc;
  crc.process_bytes(tokens.data(), tokens.size() * sizeof(TokenId));
  return crc.checksum();
}

}  // namespace

StoreLayout::StoreLayout(const ReplayConfig& config, RoutingShape shape)
    : shape_(std::move(shape)),
      id_type_(ChooseIdType(config, shape_)),
      fused_(FollowsFastDeploy(config) && config.use_fused_put),
      padded_(FollowsFastDeploy(config) && config.pad_to_max_len) {}

size_t StoreLayout::StoredRows(const Trace& trace) const {
  return std::max<size_t>(trace.rows(), padded_ ? shape_.max_model_len : 0);
}

std::string StoreLayout::EncodeLayer(const Trace& trace, size_t moe_layer) const {
  if (id_type_.bytes == 1) return EncodeLayerAs<uint8_t>(trace, moe_layer);
  if (id_type_.bytes == 2) return EncodeLayerAs<uint16_t>(trace, moe_layer);
  if (id_type_.bytes == 4) return EncodeLayerAs<int32_t>(trace, moe_layer);
  return EncodeLayerAs<int64_t>(trace, moe_layer);
}

size_t StoreLayout::PaddingBytes(const Trace& trace) const {
  return (StoredRows(trace) - trace.rows()) * trace.top_k() * id_type_.bytes;
}

std::string StoreLayout::Metadata(const Rollout& rollout) const {
  using Json = nlohmann::ordered_json;
  Json versions = Json::array();
  for (const WeightVersionSpan& span : rollout.weight_versions) {
    versions.push_back({{"version", span.version}, {"start", span.start}, {"end", span.end}});
  }
  Json record = {
      {"format_version", kFormatVersion},
      {"id", rollout.id},
      {"choice", rollout.choice},
      {"start", 0},
      {"rows", rollout.trace.rows()},
      {"stored_rows", StoredRows(rollout.trace)},
      {"fused", fused_},
      {"dtype", id_type_.name},
      {"num_layers", shape_.layers},
      {"moe_layers", shape_.moe_layers},
      {"num_experts", shape_.experts},
      {"top_k", shape_.top_k},
      {"prompt_tokens", rollout.prompt_tokens},
      {"total_tokens", rollout.tokens.size()},
      {"tokens_crc32", HashTokens(rollout.tokens)},
      {"weight_versions", std::move(versions)},
      {"token_ids", rollout.tokens},
  };
  if (shape_.positions) record["debug_mode"] = true;
  return record.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

void AppendIds(const Trace& trace, std::string& bytes) {
  const std::vector<ExpertId> ids = trace.Flatten();
  bytes.append(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(ExpertId));
}

}  // namespace waybill
