#pragma once

#include <utility>

#include "text/jinja/arguments.h"
#include "text/jinja/dict.h"
#include "text/jinja/globals.h"
#include "text/jinja/limits.h"
#include "text/jinja/scope.h"
#include "text/jinja/syntax.h"

namespace waybill::jinja {

// Gives the expressions of one rendering their values, and keeps that rendering within limits.h.
// Of no further use once it has thrown, but to ask for the line.
class Evaluator {
 public:
  explicit Evaluator(const Dict& variables) : variables_(variables) {}

  Value Evaluate(const Expression& expression, const Scope& scope);
  // Of a call, a filter or a test.
  Arguments EvaluateArguments(const Expression& call, const Scope& scope);

  // Runs `work` one level deeper. If it throws, line() is left at the innermost such call's.
  auto At(int line, const auto& work) {
    const int outer = std::exchange(line_, line);
    if (++depth_ > kMaxEvaluationDepth) Fail("calls nest more than {} deep", kMaxEvaluationDepth);
    SpendOnItems(1);
    auto result = work();
    --depth_;
    line_ = outer;
    return result;
  }
  int line() const { return line_; }

  void CountStep() {
    if (++steps_ > kMaxSteps) Fail("rendering takes more than {} steps", kMaxSteps);
  }

 private:
  Value Dispatch(const Expression& expression, const Scope& scope);
  Value LookUp(const std::string& name, const Scope& scope) const;
  Value EvaluateChain(const Expression& chain, const Scope& scope);
  Value EvaluateApplication(const Expression& call, const Scope& scope);
  Items EvaluateOperands(const Expression& expression, const Scope& scope);

  const Dict& variables_;
  Globals globals_;
  int line_ = 0;
  int depth_ = 0;
  int steps_ = 0;
};

}  // namespace waybill::jinja
