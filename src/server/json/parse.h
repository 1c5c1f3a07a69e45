#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace waybill {

// Keeps the order of keys, which chat templates print.
using Json = nlohmann::ordered_json;

// Reads a request's body in linear time, with bounded depth and size. Of repeated keys, the last
// value counts. Throws RequestError, naming the field at fault, unless it is one JSON object.
Json ParseBody(std::string_view body);

}  // namespace waybill
