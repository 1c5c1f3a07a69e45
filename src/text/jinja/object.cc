#include "text/jinja/object.h"

#include <memory>
#include <utility>

#include "text/jinja/error.h"

namespace waybill::jinja {
namespace {

class Function : public Object {
 public:
  Function(std::function<Value(const Arguments&)> call, int depth)
      : call_(std::move(call)), depth_(depth) {}

  std::string_view type_name() const override { return "function"; }
  int depth() const override { return depth_; }
  Value Call(const Arguments& arguments) override { return call_(arguments); }

 private:
  std::function<Value(const Arguments&)> call_;
  int depth_;
};

}  // namespace

Value Object::Call(const Arguments& /*arguments*/) { Fail("cannot call a {}", type_name()); }

Value MakeFunction(std::function<Value(const Arguments&)> call, int depth) {
  return Value(MakeHeld<Function>(std::move(call), depth));
}

std::optional<Value> Namespace::Attribute(std::string_view name) {
  const Value* value = attributes.Find(name);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

}  // namespace waybill::jinja
