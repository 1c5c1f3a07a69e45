#include "server/json/fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/errors.h"

namespace waybill {
namespace {

std::string Describe(const Json& value) {
  if (value.is_null()) return "missing";
  if (value.is_array()) return fmt::format("a list of {}", value.size());
  if (value.is_object()) return "an object";
  if (value.is_boolean()) return fmt::to_string(value.get<bool>());
  if (value.is_number_unsigned()) return fmt::to_string(value.get<uint64_t>());
  if (value.is_number_integer()) return fmt::to_string(value.get<int64_t>());
  if (value.is_number()) return fmt::to_string(value.get<double>());
  const auto& text = value.get_ref<const std::string&>();
  const std::string start = fmt::format("{:.64}", text);
  return fmt::format("{:?}{}", start, start.size() < text.size() ? "..." : "");
}

// Clients send 1e8 and 16.0 where they mean integers.
std::optional<int> SaturatedInt(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number)) return std::nullopt;
  return static_cast<int>(std::clamp<double>(number, INT_MIN, INT_MAX));
}

const Json::object_t::Container& Entries(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}

JsonField Member(const JsonField& object, std::string_view key, const Json& value) {
  return {value, fmt::format("{}{}{:.64}", object.name(), object.name().empty() ? "" : ".", key)};
}

}  // namespace

bool JsonField::present() const { return !value_->is_null(); }
bool JsonField::IsBool() const { return value_->is_boolean(); }
bool JsonField::IsString() const { return value_->is_string(); }
bool JsonField::IsList() const { return value_->is_array(); }

bool JsonField::IsBlank() const {
  if (IsBool()) return !*Bool();
  if (IsString()) return String()->empty();
  return value_->is_number() ? value_->get<double>() == 0 : value_->empty();
}

bool JsonField::IsBatch() const {
  return IsList() && !value_->empty() &&
         (value_->front().is_string() || value_->front().is_array());
}

std::optional<bool> JsonField::Bool() const {
  if (!present()) return std::nullopt;
  if (!IsBool()) Refuse("must be true or false");
  return value_->get<bool>();
}

std::optional<float> JsonField::Float() const {
  if (!present()) return std::nullopt;
  if (!value_->is_number()) Refuse("must be a number");
  const auto number = value_->get<double>();
  if (std::abs(number) > std::numeric_limits<float>::max()) Refuse("must fit a 32-bit float");
  return static_cast<float>(number);
}

std::optional<int> JsonField::Int(int min, int max) const {
  if (!present()) return std::nullopt;
  const std::optional<int> number = SaturatedInt(*value_);
  if (!number) Refuse("must be an integer");
  if (*number < min) Refuse(fmt::format("must be at least {}", min));
  if (*number > max) Refuse(fmt::format("must be at most {}", max));
  return number;
}

std::optional<uint64_t> JsonField::Bits64() const {
  if (!present()) return std::nullopt;
  if (!value_->is_number_integer()) Refuse("must be an integer of at most 64 bits");
  return value_->get<uint64_t>();
}

std::optional<std::string_view> JsonField::String(size_t max_bytes) const {
  if (!present()) return std::nullopt;
  if (!IsString()) Refuse("must be a string");
  const auto& text = value_->get_ref<const std::string&>();
  if (text.size() > max_bytes) Refuse(fmt::format("may have at most {} bytes", max_bytes));
  return text;
}

std::vector<JsonField> JsonField::Items(size_t max_count) const {
  std::vector<JsonField> items;
  if (!present()) return items;
  if (!IsList()) Refuse("must be a list");
  if (value_->size() > max_count) Refuse(fmt::format("may have at most {} items", max_count));
  for (const Json& item : *value_) {
    items.emplace_back(item, fmt::format("{}[{}]", name_, items.size()));
  }
  return items;
}

std::vector<std::pair<std::string_view, JsonField>> JsonField::Members(size_t max_count) const {
  std::vector<std::pair<std::string_view, JsonField>> members;
  if (!present()) return members;
  if (!value_->is_object()) Refuse("must be an object");
  if (value_->size() > max_count) Refuse(fmt::format("may have at most {} keys", max_count));
  for (const auto& [key, value] : Entries(*value_)) {
    members.emplace_back(key, Member(*this, key, value));
  }
  return members;
}

std::vector<TokenId> JsonField::Tokens(int vocabulary) const {
  std::vector<TokenId> tokens;
  if (!present()) return tokens;
  if (!IsList()) Refuse("must be a list of token ids");
  tokens.reserve(value_->size());
  for (const Json& item : *value_) {
    const TokenId token = SaturatedInt(item).value_or(kNoToken);
    if (token < 0 || token >= vocabulary) {
      throw RequestError(name_, fmt::format("{}[{}] is {}, but must be a token id from 0 to {}",
                                            name_, tokens.size(), Describe(item), vocabulary - 1));
    }
    tokens.push_back(token);
  }
  return tokens;
}

void JsonField::Refuse(std::string_view objection) const {
  throw RequestError(name_, fmt::format("{} is {}, but {}", name_, Describe(*value_), objection));
}

JsonObject::JsonObject(JsonField field) : field_(std::move(field)) {
  if (field_.present() && !field_.json().is_object()) field_.Refuse("must be an object");
  read_.resize(field_.json().size());
}

JsonField JsonObject::operator[](std::string_view key) {
  for (size_t i = 0; i < read_.size(); ++i) {
    const auto& [name, value] = Entries(field_.json())[i];
    if (name != key) continue;
    read_[i] = true;
    return Member(field_, key, value);
  }
  static const Json kAbsent;
  return Member(field_, key, kAbsent);
}

bool JsonObject::Has(std::string_view key) const { return field_.json().contains(key); }

std::vector<JsonField> JsonObject::Unread(size_t max_count) const {
  std::vector<JsonField> unread;
  for (size_t i = 0; i < read_.size() && unread.size() < max_count; ++i) {
    const auto& [name, value] = Entries(field_.json())[i];
    if (!read_[i] && !value.is_null()) unread.push_back(Member(field_, name, value));
  }
  return unread;
}

}  // namespace waybill
