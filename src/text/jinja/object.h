#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/dict.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

// A value with identity: a function, a macro, a namespace or a loop.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  // Of the values that only this object's destruction releases.
  virtual int depth() const { return 0; }
  virtual std::optional<Value> Attribute(std::string_view /*name*/) { return std::nullopt; }
  virtual bool callable() const { return true; }
  virtual Value Call(const Arguments& arguments);
};

// `depth` is that of the deepest value that `call` holds.
Value MakeFunction(std::function<Value(const Arguments&)> call, int depth = 0);

// The one thing that a template can assign into. It can come to hold itself, so whoever makes one
// clears it at the end.
class Namespace : public Object {
 public:
  std::string_view type_name() const override { return "namespace"; }
  std::optional<Value> Attribute(std::string_view name) override;
  bool callable() const override { return false; }

  Dict attributes;
};

}  // namespace waybill::jinja
