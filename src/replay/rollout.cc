#include "replay/rollout.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/errors.h"

namespace waybill {
namespace {

// Leaves room for "@<choice>.pdtensor" in a file name of 255 bytes.
constexpr size_t kMaxIdBytes = 200;

bool IsWordCharacter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

bool IsSafe(std::string_view id) {
  return !id.empty() && id.size() <= kMaxIdBytes && IsWordCharacter(id.front()) &&
         std::ranges::all_of(id, [](char c) {
           return IsWordCharacter(c) || std::string_view(".:=+-").find(c) != std::string_view::npos;
         });
}

// It reports a put of the first kind as done, and stores nothing.
bool IsReservedByP2pstore(std::string_view id) {
  return id.find("88888888") != std::string_view::npos || id.starts_with("__p2p_");
}

// Removes a final ":<decimal>" from `id`, and returns the number.
std::optional<uint64_t> PopNumber(std::string_view& id) {
  const size_t colon = id.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  const char* const end = id.data() + id.size();
  uint64_t number = 0;
  const auto [stop, error] = std::from_chars(id.data() + colon + 1, end, number);
  if (error != std::errc() || stop != end) return std::nullopt;
  id = id.substr(0, colon);
  return number;
}

struct TurnId {
  std::string_view prefix;
  uint64_t turn = 0;
  std::string_view segment;  // With its colon.
};

std::optional<TurnId> ParseTurnId(std::string_view id) {
  std::string_view rest = id;
  if (!PopNumber(rest)) return std::nullopt;
  const std::string_view segment = id.substr(rest.size());
  const std::optional<uint64_t> turn = PopNumber(rest);
  if (!turn) return std::nullopt;
  return TurnId{.prefix = rest, .turn = *turn, .segment = segment};
}

}  // namespace

void CheckRolloutId(const ReplayConfig& config, std::string_view field, std::string_view id) {
  const auto refuse = [&](std::string_view remedy) {
    throw RequestError(
        std::string(field),
        fmt::format("`{}` is {:?}{}, but it names the routing trace; {}", field,
                    id.substr(0, kMaxIdBytes), id.size() > kMaxIdBytes ? "..." : "", remedy));
  };
  if (!IsSafe(id)) {
    refuse(fmt::format("use 1 to {} letters, digits or any of _.:=+-, and start with none of .:=+-",
                       kMaxIdBytes));
  }
  if (config.routing_store_type == StoreType::kRdma && IsReservedByP2pstore(id)) {
    refuse("p2pstore keeps no key that holds 88888888 or starts with __p2p_, so use another");
  }
  if (config.only_last_turn && !ParseTurnId(id)) {
    refuse("under only_last_turn, write <data>:<gen>:<turn>:<segment>, the last two in decimal");
  }
}

void CheckRows(const Trace& rows, size_t first_position, const RoutingShape& shape) {
  if (!shape.positions) return CheckRoutes(rows, shape.experts);
  for (size_t row = 0; row < rows.rows(); ++row) {
    for (const ExpertId id : rows.Row(row)) {
      if (id == static_cast<ExpertId>(first_position + row)) continue;
      throw Error(fmt::format("token {} has the row of position {}", row, id));
    }
  }
}

std::string StoreKey(std::string_view id, int choice) {
  return choice == 0 ? std::string(id) : fmt::format("{}@{}", id, choice);
}

std::optional<std::string> PreviousTurnId(std::string_view id) {
  const std::optional<TurnId> parts = ParseTurnId(id);
  if (!parts || parts->turn == 0) return std::nullopt;
  return fmt::format("{}:{}{}", parts->prefix, parts->turn - 1, parts->segment);
}

}  // namespace waybill
