#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace waybill {

// Typed access to a JSON file of settings, or to one object within it. A key that is absent, null
// or empty has no value. One of the wrong type or out of range throws a FileError that names file
// and key.
class ConfigFile {
 public:
  // Throws FileError.
  explicit ConfigFile(const std::filesystem::path& path);

  bool Has(std::string_view key) const { return Find(key) != nullptr; }
  bool IsBool(std::string_view key) const;
  // Present, but null.
  bool IsNull(std::string_view key) const;

  std::optional<bool> Bool(std::string_view key) const;
  // A whole number may be written as a float.
  std::optional<int> Int(std::string_view key, int least, int most) const;
  std::optional<double> Number(std::string_view key, double least, double most) const;
  std::optional<std::string> String(std::string_view key) const;
  // An empty object has no value either.
  std::optional<ConfigFile> Object(std::string_view key) const;

  // Both take a lone value as a list of one, and no value as an empty list.
  std::vector<int> Ints(std::string_view key) const;
  std::vector<std::string> Strings(std::string_view key) const;

  std::vector<std::string> Keys() const;

  // Throws "FILE: KEY is VALUE; REMEDY".
  [[noreturn]] void Refuse(std::string_view key, std::string_view remedy) const;

 private:
  const nlohmann::json* Find(std::string_view key) const;
  std::vector<const nlohmann::json*> Elements(std::string_view key) const;

  std::string prefix_;  // Of a key in a message: the file, and the objects that lead to this one.
  std::shared_ptr<const nlohmann::json> object_;
};

}  // namespace waybill
