#pragma once

#include <memory>
#include <vector>

#include "text/jinja/dict.h"
#include "text/jinja/object.h"

namespace waybill::jinja {

// Jinja's own functions, for one rendering: range, dict, namespace and joiner.
class Globals {
 public:
  Globals();
  ~Globals();
  Globals(const Globals&) = delete;
  Globals& operator=(const Globals&) = delete;

  const Dict& functions() const { return functions_; }

 private:
  Dict functions_;
  std::vector<std::shared_ptr<Namespace>> namespaces_;
};

}  // namespace waybill::jinja
