#include "server/json/parse.h"

#include <fmt/format.h>

#include <cstddef>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/json_text.h"

namespace waybill {
namespace {

constexpr size_t kMaxValues = size_t{1} << 26;
// Keys, strings, lists and objects, each of which takes several times the memory of a number.
constexpr size_t kMaxParts = size_t{1} << 22;
constexpr int kNamedLevels = 2;  // Of the place of a fault, as in sampling_params.top_p.

using Members = std::vector<std::pair<std::string, Json>>;

// The library's own insertion searches all earlier keys, and copies their values when it grows.
Json MakeObject(Members members) {
  Json object = Json::object();
  Json::object_t::Container& entries = object.get_ref<Json::object_t&>();
  entries.reserve(members.size());
  std::unordered_map<std::string_view, size_t> places;
  for (auto& [key, value] : members) {
    const auto [place, is_new] = places.emplace(key, entries.size());
    if (is_new) entries.emplace_back(key, nullptr);
    entries[place->second].second = std::move(value);
  }
  return object;
}

class Builder final : public Json::json_sax_t {
 public:
  Json Take() { return std::move(root_); }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(number_integer_t value) override { return Add(value); }
  bool number_unsigned(number_unsigned_t value) override { return Add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return Add(value); }
  bool string(string_t& value) override {
    CountPart();
    return Add(std::move(value));
  }
  bool binary(binary_t& value) override { return Add(std::move(value)); }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool key(string_t& key) override {
    CountPart();
    open_.back().members.emplace_back(std::move(key), nullptr);
    return true;
  }
  bool end_object() override { return Close(MakeObject(std::move(open_.back().members))); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Close(std::move(open_.back().items)); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view what = error.what();
    Refuse(fmt::format("is not valid JSON: {:.200}", what.substr(what.find(' ') + 1)));
  }

 private:
  // An array or an object that is being read. An object's value follows its key.
  struct Container {
    Json::array_t items;
    Members members;
  };

  bool Add(Json value) {
    if (++values_ > kMaxValues) Refuse(fmt::format("has over {} values; split it", kMaxValues));
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (open_.back().members.empty()) {
      open_.back().items.push_back(std::move(value));
    } else {
      open_.back().members.back().second = std::move(value);
    }
    return true;
  }

  void CountPart() {
    if (++parts_ <= kMaxParts) return;
    Refuse(fmt::format("has over {} keys, strings, lists and objects; split it", kMaxParts));
  }

  bool Open() {
    CountPart();
    if (open_.size() == kMaxJsonDepth) Refuse(fmt::format("is nested over {} deep", kMaxJsonDepth));
    open_.emplace_back();
    return true;
  }

  bool Close(Json value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  [[noreturn]] void Refuse(std::string_view fault) const {
    std::string field;
    for (const Container& object : open_ | std::views::take(kNamedLevels)) {
      if (object.members.empty()) break;
      field += fmt::format("{}{:.64}", field.empty() ? "" : ".", object.members.back().first);
    }
    if (field.empty()) throw RequestError("", fmt::format("the body {}", fault));
    throw RequestError(field, fmt::format("at or just after {}, the body {}", field, fault));
  }

  std::vector<Container> open_;
  size_t values_ = 0;
  size_t parts_ = 0;
  Json root_;
};

}  // namespace

Json ParseBody(std::string_view body) {
  Builder builder;
  Json::sax_parse(body, &builder);
  Json root = builder.Take();
  if (!root.is_object()) throw RequestError("", "the body must be a JSON object");
  return root;
}

}  // namespace waybill
