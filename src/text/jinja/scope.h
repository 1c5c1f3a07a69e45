#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace waybill::jinja {

// The variables of one block, iteration or call. Names are views into the parsed template.
class Scope {
 public:
  explicit Scope(const Scope* parent) : parent_(parent) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  // Null if neither this scope nor one around it has the name.
  const Value* Find(std::string_view name) const {
    for (const auto& [key, value] : variables_) {
      if (key == name) return &value;
    }
    return parent_ != nullptr ? parent_->Find(name) : nullptr;
  }

  // Never reaches a scope around this one.
  void Set(std::string_view name, Value value) {
    for (auto& [key, old] : variables_) {
      if (key != name) continue;
      old = std::move(value);
      return;
    }
    variables_.emplace_back(name, std::move(value));
  }

  // For a macro, which a template can carry out of the scope that defines it.
  std::weak_ptr<const Scope> Watch() {
    if (!alive_) alive_ = std::shared_ptr<const Scope>(this, [](const Scope*) {});
    return alive_;
  }

 private:
  const Scope* parent_;
  std::vector<std::pair<std::string_view, Value>> variables_;
  std::shared_ptr<const Scope> alive_;  // Owns nothing, and expires with the scope.
};

}  // namespace waybill::jinja
