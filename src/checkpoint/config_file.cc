#include "checkpoint/config_file.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/files.h"

namespace waybill {
namespace {

using nlohmann::json;

// Short, whatever the value holds.
std::string Describe(const json* value) {
  if (value == nullptr) return "not set";
  if (value->is_array()) return "a list";
  if (value->is_object()) return "an object";
  if (value->is_string()) return fmt::format("{:?}", value->get<std::string>().substr(0, 80));
  return value->dump();
}

bool IsWithin(const json& value, double least, double most) {
  return value.is_number() && value.get<double>() >= least && value.get<double>() <= most;
}

bool IsWhole(const json& value, int least, int most) {
  return IsWithin(value, least, most) && std::trunc(value.get<double>()) == value.get<double>();
}

}  // namespace

ConfigFile::ConfigFile(const std::filesystem::path& path)
    : prefix_(path.string() + ": "), object_(std::make_shared<json>(ReadJsonFile(path))) {}

bool ConfigFile::IsBool(std::string_view key) const { return Has(key) && Find(key)->is_boolean(); }

bool ConfigFile::IsNull(std::string_view key) const { return object_->contains(key) && !Has(key); }

std::optional<bool> ConfigFile::Bool(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) Refuse(key, "it must be true or false");
  return value->get<bool>();
}

std::optional<int> ConfigFile::Int(std::string_view key, int least, int most) const {
  const json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!IsWhole(*value, least, most)) {
    Refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return value->get<int>();
}

std::optional<double> ConfigFile::Number(std::string_view key, double least, double most) const {
  const json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!IsWithin(*value, least, most)) {
    Refuse(key, fmt::format("it must be a number from {:g} to {:g}", least, most));
  }
  return value->get<double>();
}

std::optional<std::string> ConfigFile::String(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) Refuse(key, "it must be a string");
  return value->get<std::string>();
}

std::optional<ConfigFile> ConfigFile::Object(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) Refuse(key, "it must be an object");
  if (value->empty()) return std::nullopt;
  ConfigFile inner = *this;
  inner.prefix_ += fmt::format("{}.", key);
  inner.object_ = std::shared_ptr<const json>(object_, value);
  return inner;
}

std::vector<int> ConfigFile::Ints(std::string_view key) const {
  std::vector<int> numbers;
  for (const json* element : Elements(key)) {
    if (!IsWhole(*element, std::numeric_limits<int>::min(), std::numeric_limits<int>::max())) {
      Refuse(key, fmt::format("it must hold whole numbers, not {}", Describe(element)));
    }
    numbers.push_back(element->get<int>());
  }
  return numbers;
}

std::vector<std::string> ConfigFile::Strings(std::string_view key) const {
  std::vector<std::string> strings;
  for (const json* element : Elements(key)) {
    if (!element->is_string()) {
      Refuse(key, fmt::format("it must hold strings, not {}", Describe(element)));
    }
    strings.push_back(element->get<std::string>());
  }
  return strings;
}

std::vector<std::string> ConfigFile::Keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->items()) keys.push_back(key);
  return keys;
}

void ConfigFile::Refuse(std::string_view key, std::string_view remedy) const {
  throw FileError(fmt::format("{}{} is {}; {}", prefix_, key, Describe(Find(key)), remedy));
}

const json* ConfigFile::Find(std::string_view key) const {
  const auto found = object_->find(key);
  return key.empty() || found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<const json*> ConfigFile::Elements(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const json*> elements;
  for (const json& element : *value) elements.push_back(&element);
  return elements;
}

}  // namespace waybill
