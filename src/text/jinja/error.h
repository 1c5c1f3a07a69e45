#pragma once

#include <fmt/base.h>

#include "base/errors.h"

namespace waybill::jinja {

// A template cannot be parsed, or fails on its variables.
class TemplateError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void ThrowTemplateError(fmt::string_view format, fmt::format_args arguments);

// Throws TemplateError. The lexer, the parser or the renderer puts the line before the message.
template <typename... T>
[[noreturn]] void Fail(fmt::format_string<const T&...> format, const T&... arguments) {
  ThrowTemplateError(format, fmt::make_format_args(arguments...));
}

}  // namespace waybill::jinja
