#include "text/jinja/error.h"

#include <fmt/format.h>

namespace waybill::jinja {

void ThrowTemplateError(fmt::string_view format, fmt::format_args arguments) {
  throw TemplateError(fmt::vformat(format, arguments));
}

}  // namespace waybill::jinja
