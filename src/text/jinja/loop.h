#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "text/jinja/object.h"

namespace waybill::jinja {

// The variable `loop`. As in Jinja, it draws an item only when the body or an attribute needs it,
// so a loop's condition sees what earlier iterations did.
class Loop : public Object, public std::enable_shared_from_this<Loop> {
 public:
  using Source = std::function<std::optional<Value>()>;
  using Recursion = std::function<Value(const Value& iterable)>;

  // `recursion` is null unless the loop is marked recursive; `level` counts recursions.
  Loop(Source source, Recursion recursion, int level);

  // Empty at the end.
  std::optional<Value> Advance();
  // Drops the items and the callbacks, since a template can keep `loop` past its end.
  void Close();

  std::string_view type_name() const override { return "loop"; }
  std::optional<Value> Attribute(std::string_view name) override;
  Value Call(const Arguments& arguments) override;

 private:
  bool Has(size_t index);
  size_t Length();
  Value Cycle(const Arguments& arguments) const;
  Value Changed(const Arguments& arguments);

  Source source_;
  Recursion recursion_;
  int level_;
  Items drawn_;
  size_t started_ = 0;  // Iterations, the present one included.
  std::optional<Items> last_changed_;
};

}  // namespace waybill::jinja
