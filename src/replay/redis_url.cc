#include "replay/redis_url.h"

#include <charconv>
#include <cstdint>

namespace waybill {
namespace {

constexpr size_t kAbsent = std::string_view::npos;

// True if all of `text` is a number that fits.
bool ReadNumber(std::string_view text, int& number, int base = 10) {
  uint16_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  number = value;
  return error == std::errc() && stop == text.data() + text.size();
}

// As in Python's clients, a percent sign that begins no escape stands for itself.
std::string Unescape(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    int byte = 0;
    const bool escape =
        text.size() >= 3 && text.front() == '%' && ReadNumber(text.substr(1, 2), byte, 16);
    plain += escape ? static_cast<char>(byte) : text.front();
    text.remove_prefix(escape ? 3 : 1);
  }
  return plain;
}

}  // namespace

std::optional<RedisUrl> ParseRedisUrl(std::string_view url) {
  constexpr std::string_view kScheme = "redis://";
  if (!url.starts_with(kScheme)) return std::nullopt;
  url.remove_prefix(kScheme.size());
  RedisUrl parts;
  if (const size_t at = url.rfind('@'); at != kAbsent) {
    const size_t colon = url.substr(0, at).find(':');
    if (colon == kAbsent) return std::nullopt;
    parts.user = Unescape(url.substr(0, colon));
    parts.password = Unescape(url.substr(colon + 1, at - colon - 1));
    url.remove_prefix(at + 1);
  }
  if (url.ends_with('/')) url.remove_suffix(1);
  if (const size_t slash = url.find('/'); slash != kAbsent) {
    if (!ReadNumber(url.substr(slash + 1), parts.database)) return std::nullopt;
    url = url.substr(0, slash);
  }
  if (const size_t colon = url.rfind(':'); colon != kAbsent && !url.ends_with(']')) {
    if (!ReadNumber(url.substr(colon + 1), parts.port)) return std::nullopt;
    url = url.substr(0, colon);
  }
  const bool bracketed = url.starts_with('[') && url.ends_with(']');
  if (bracketed) url = url.substr(1, url.size() - 2);
  if (url.empty() || url.find_first_of(bracketed ? "[]?# " : "[]?# :") != kAbsent) {
    return std::nullopt;
  }
  parts.host = url;
  return parts;
}

}  // namespace waybill
