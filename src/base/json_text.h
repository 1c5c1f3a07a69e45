// JSON as users' programs write it. Python's NaN and Infinity become strings of those words, so
// they matter only under a key that is read, whose error then names them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace waybill {

// Of any JSON that is read, since the library copies and prints a value by recursion.
constexpr int kMaxJsonDepth = 128;

// Throws Error, which tells where and what the fault is. It quotes nothing, which could be secret.
nlohmann::json ParseJson(std::string_view text);

// The value of a flag. Whole numbers such as 2.0 and 1e9 become integers. Throws ConfigError, with
// `example`, unless it is an object.
nlohmann::json ParseJsonFlag(std::string_view flag, std::string_view text,
                             std::string_view example);

}  // namespace waybill
