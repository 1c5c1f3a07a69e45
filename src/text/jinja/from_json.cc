#include "text/jinja/from_json.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "text/jinja/dict.h"
#include "text/jinja/limits.h"
#include "text/utf8.h"

namespace waybill::jinja {
namespace {

using Json = nlohmann::ordered_json;

Value Text(const std::string& text) {
  if (!IsUtf8(text)) Fail("a string is not valid UTF-8");
  return Value(text);
}

Value Convert(const Json& json, size_t depth) {
  CheckValueDepth(depth);
  if (json.is_boolean()) return Value(json.get<bool>());
  if (json.is_number_unsigned()) return Value(json.get<uint64_t>());
  if (json.is_number_integer()) return Value(json.get<int64_t>());
  if (json.is_number_float()) return Value(json.get<double>());
  if (json.is_string()) return Text(json.get_ref<const std::string&>());
  if (json.is_array()) {
    CheckItems(json.size());
    Items items;
    for (const Json& item : json) items.push_back(Convert(item, depth + 1));
    return Value(std::move(items));
  }
  if (!json.is_object()) return {};
  Dict dict;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    dict.Set(Text(key), Convert(item, depth + 1));
  }
  return Value(std::move(dict));
}

class ValueBuilder final : public Json::json_sax_t {
 public:
  const Value& result() const { return open_.front().front(); }

  bool null() override { return Add({}); }
  bool boolean(bool value) override { return Add(Value(value)); }
  bool number_integer(int64_t value) override { return Add(Value(value)); }
  bool number_unsigned(uint64_t value) override { return Add(Value(value)); }
  bool number_float(double value, const std::string& text) override {
    const std::optional<Int> wide = ParseInt(text, 10);
    return Add(wide ? Value(*wide) : Value(value));
  }
  bool string(std::string& value) override { return Add(Value(std::move(value))); }
  bool key(std::string& value) override { return string(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Add(Value(Close())); }
  bool end_object() override {
    const Items items = Close();
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.Set(items[i], items[i + 1]);
    return Add(Value(std::move(dict)));
  }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    Fail("not valid JSON at byte {}", position);
  }

 private:
  bool Add(Value value) {
    CheckItems(open_.back().size() + 1);
    open_.back().push_back(std::move(value));
    return true;
  }
  bool Open() {
    CheckValueDepth(open_.size());
    open_.emplace_back();
    return true;
  }
  Items Close() {
    Items items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  // What each unfinished container has so far; an object's keys and values alternate.
  std::vector<Items> open_{1};
};

}  // namespace

Value FromJson(const Json& json) { return Convert(json, 0); }

Value ParseJson(std::string_view text) {
  ValueBuilder builder;
  Json::sax_parse(text, &builder);
  return builder.result();
}

}  // namespace waybill::jinja
