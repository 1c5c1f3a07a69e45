// Typed access to a parsed request. Null means absent, and every error is a RequestError that names
// the field, its value and what it must be. Both classes borrow the JSON.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "server/json/parse.h"

namespace waybill {

class JsonField {
 public:
  JsonField(const Json& value, std::string name) : value_(&value), name_(std::move(name)) {}

  const Json& json() const { return *value_; }
  const std::string& name() const { return name_; }

  bool present() const;
  bool IsBool() const;
  bool IsString() const;
  bool IsList() const;
  // Absent, false, zero or empty.
  bool IsBlank() const;
  // Whether it is a list that starts with a string or a list.
  bool IsBatch() const;

  // These give nothing for an absent field.
  std::optional<bool> Bool() const;
  std::optional<float> Float() const;
  // A value beyond the range of int counts as that range's end.
  std::optional<int> Int(int min = INT_MIN, int max = INT_MAX) const;
  // Any signed or unsigned 64-bit integer.
  std::optional<uint64_t> Bits64() const;
  std::optional<std::string_view> String(size_t max_bytes = SIZE_MAX) const;
  std::vector<JsonField> Items(size_t max_count) const;
  std::vector<std::pair<std::string_view, JsonField>> Members(size_t max_count) const;
  std::vector<TokenId> Tokens(int vocabulary) const;

  // Throws "<name> is <value>, but <objection>".
  [[noreturn]] void Refuse(std::string_view objection) const;

 private:
  const Json* value_;
  std::string name_;
};

// An object that remembers which of its members were asked for.
class JsonObject {
 public:
  // An absent field is an empty object. The body itself has the name "".
  explicit JsonObject(JsonField field);

  JsonField operator[](std::string_view key);
  // Whether the key is there, even with the value null.
  bool Has(std::string_view key) const;

  // The members that are present and were not asked for, as far as `max_count`.
  std::vector<JsonField> Unread(size_t max_count) const;

 private:
  JsonField field_;
  std::vector<bool> read_;
};

}  // namespace waybill
