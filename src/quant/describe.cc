#include "quant/describe.h"

#include <array>

namespace waybill {
namespace {

std::string Operand(Element element, Span span, const char* row) {
  constexpr std::array kElements = {"bf16", "e4m3", "int8", "int4"};
  const std::array spans = {"group", row, "block"};
  const std::string name = kElements[static_cast<size_t>(element)];
  return element == Element::kBf16 ? name : name + " per " + spans[static_cast<size_t>(span)];
}

}  // namespace

std::string Describe(const Scheme& scheme) {
  return Operand(scheme.weight, scheme.weight_span, "output") + " x " +
         Operand(scheme.activation, scheme.activation_span, "token") +
         (scheme.rotation > 0 ? ", rotated by " + std::to_string(scheme.rotation) : "");
}

}  // namespace waybill
