// Reads the text of one finished call. Everything here is linear in its input.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/syntax.h"

namespace waybill {

constexpr std::string_view kJsonSpace = " \t\r\n";

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object. Values that the model wrote as JSON keep their spelling.
};

// Follows JSON's strings and brackets byte by byte, without judging them.
class JsonNesting {
 public:
  void Take(char byte);
  bool in_string() const { return in_string_; }
  ptrdiff_t depth() const { return depth_; }

 private:
  ptrdiff_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// GLM writes strings bare, so only a tool's schema tells the string "7" from the number 7.
class ArgumentTypes {
 public:
  // `tools` is a request's field. Whatever is not a schema there allows every type.
  explicit ArgumentTypes(const nlohmann::ordered_json& tools);

  // A string, unless `text` is other JSON and the schema allows its type or forbids strings.
  std::string ToJson(std::string_view tool, std::string_view key, std::string_view text) const;

 private:
  template <class T>
  using ByName = std::map<std::string, T, std::less<>>;

  ByName<ByName<unsigned>> types_;  // By tool and argument, a bit for each type.
};

// `body` leaves out the tags around it. Empty if it is malformed; only a list gives several calls.
std::vector<ToolCall> ReadCalls(CallSyntax syntax, std::string_view body,
                                const ArgumentTypes& types);

}  // namespace waybill
