#include "text/jinja/renderer.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "text/jinja/access.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/loop.h"
#include "text/jinja/printing.h"

namespace waybill::jinja {
namespace {

// Runs statements. Each overload of Run() adds its text to out_.
class Renderer {
 public:
  explicit Renderer(Evaluator& evaluator) : evaluator_(evaluator) {}

  Flow Run(const Body& body, Scope& scope) {
    for (const Statement& statement : body) {
      const Flow flow = evaluator_.At(statement.line, [&] {
        return std::visit([&](const auto& action) { return Run(action, scope); }, statement.action);
      });
      if (flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }

  // What `work` writes, kept out of the output.
  std::string TextOf(const auto& work) {
    const size_t start = out_.size();
    work();
    std::string text = out_.substr(start);
    out_.resize(start);
    return text;
  }

 private:
  Flow Run(Flow flow, Scope& /*scope*/) { return flow; }

  Flow Run(const Print& node, Scope& scope) {
    Write(evaluator_.Evaluate(node.value, scope));
    return Flow::kOn;
  }

  Flow Run(const If& node, Scope& scope) {
    for (const If::Branch& branch : node.branches) {
      if (evaluator_.Evaluate(branch.condition, scope).truth()) return Run(branch.body, scope);
    }
    return Run(node.otherwise, scope);
  }

  Flow Run(const For& node, Scope& scope) {
    return RunLoop(node, evaluator_.Evaluate(node.iterable, scope), scope, 0);
  }

  Flow Run(const Set& node, Scope& scope) {
    Assign(node.target, evaluator_.Evaluate(node.value, scope), scope);
    return Flow::kOn;
  }

  Flow Run(const Capture& node, Scope& scope) {
    Scope inner(&scope);
    Flow flow = Flow::kOn;
    inner.Set(kBlockText, Value(TextOf([&] { flow = Run(node.body, inner); })));
    if (flow != Flow::kOn) return flow;
    const Value value = evaluator_.Evaluate(node.filters, inner);
    node.target ? Assign(*node.target, value, scope) : Write(value);
    return Flow::kOn;
  }

  Flow Run(const With& node, Scope& scope) {
    Scope inner(&scope);
    for (const Set& set : node.assignments) {
      Assign(set.target, evaluator_.Evaluate(set.value, scope), inner);
    }
    return Run(node.body, inner);
  }

  Flow Run(const Macro& node, Scope& scope) {
    scope.Set(node.name, Close(node, scope));
    return Flow::kOn;
  }

  Flow Run(const CallBlock& node, Scope& scope) {
    const Value macro = evaluator_.Evaluate(node.call.operands[0], scope);
    Arguments arguments = evaluator_.EvaluateArguments(node.call, scope);
    arguments.keywords.Set("caller", Close(node.caller, scope));
    Write(macro.object().Call(arguments));
    return Flow::kOn;
  }

  void Write(const Value& value) {
    value.is_string() ? Append(out_, value.string()) : Append(out_, Str(value));
  }

  void Assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Expression::Kind::kVariable) return scope.Set(target.name, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = evaluator_.Evaluate(target.operands[0], scope);
      auto* space =
          owner.type() == Type::kObject ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
      if (space == nullptr) owner.FailExpecting("a namespace to assign into");
      return space->attributes.Set(target.name, value);
    }
    const Elements elements(value);
    const Items& parts = elements.items();
    if (parts.size() != target.operands.size()) {
      Fail("expected {} values to unpack, not {}", target.operands.size(), parts.size());
    }
    for (size_t i = 0; i < parts.size(); ++i) Assign(target.operands[i], parts[i], scope);
  }

  Flow RunLoop(const For& node, const Value& iterable, const Scope& scope, int level) {
    const Elements elements(iterable);
    auto next = elements.begin();
    const auto draw = [&]() -> std::optional<Value> {
      while (next != elements.end()) {
        const Value& item = *next++;
        evaluator_.CountStep();
        if (Admits(node, item, scope)) return item;
      }
      return std::nullopt;
    };
    const auto recurse = [&](const Value& inner) {
      return Value(TextOf([&] { RunLoop(node, inner, scope, level + 1); }));
    };
    const auto loop =
        std::make_shared<Loop>(draw, node.recursive ? Loop::Recursion(recurse) : nullptr, level);
    if (Iterate(node, loop, scope)) return Flow::kOn;
    Scope inner(&scope);
    return Run(node.otherwise, inner);
  }

  bool Admits(const For& node, const Value& item, const Scope& scope) {
    if (!node.condition) return true;
    Scope inner(&scope);
    Assign(node.target, item, inner);
    return evaluator_.Evaluate(*node.condition, inner).truth();
  }

  // Tells whether any iteration ran to its end, which is what Jinja's `else` goes by.
  bool Iterate(const For& node, const std::shared_ptr<Loop>& loop, const Scope& scope) {
    const std::unique_ptr<Loop, decltype([](Loop* ended) { ended->Close(); })> closer(loop.get());
    bool completed = false;
    while (const std::optional<Value> item = loop->Advance()) {
      Scope inner(&scope);
      inner.Set("loop", Value(loop));
      Assign(node.target, *item, inner);
      const Flow flow = Run(node.body, inner);
      if (flow == Flow::kBreak) break;
      completed = completed || flow == Flow::kOn;
    }
    return completed;
  }

  // The macro as a function that sees the variables of `scope`.
  Value Close(const Macro& macro, Scope& scope) {
    return MakeFunction([this, &macro, home = scope.Watch()](const Arguments& arguments) {
      if (home.expired()) Fail("'{}' is called outside the block that defines it", macro.name);
      evaluator_.CountStep();
      Scope inner(home.lock().get());
      BindParameters(macro, arguments, inner);
      BindExtras(macro, arguments, inner);
      return Value(TextOf([&] { Run(macro.body, inner); }));
    });
  }

  void BindParameters(const Macro& macro, const Arguments& arguments, Scope& scope) {
    std::vector<const Macro::Parameter*> defaulted;
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      const Macro::Parameter& parameter = macro.parameters[i];
      const Value* given = i < arguments.positional.size()
                               ? &arguments.positional[i]
                               : arguments.keywords.Find(parameter.name);
      scope.Set(parameter.name, given != nullptr ? *given : NotPassed(parameter.name));
      if (given == nullptr && parameter.fallback) defaulted.push_back(&parameter);
    }
    // Afterwards, since a default may use any other parameter.
    for (const Macro::Parameter* parameter : defaulted) {
      scope.Set(parameter->name, evaluator_.Evaluate(*parameter->fallback, scope));
    }
  }

  static void BindExtras(const Macro& macro, const Arguments& arguments, Scope& scope) {
    const size_t bound = std::min(arguments.positional.size(), macro.parameters.size());
    if (macro.takes_varargs) {
      scope.Set("varargs", Value(arguments.After(bound).positional, Type::kTuple));
    } else if (arguments.positional.size() > bound) {
      Fail("'{}' takes at most {} arguments", macro.name, bound);
    }
    if (macro.takes_caller) scope.Set("caller", NotPassed("caller"));
    const auto open = std::span(macro.parameters).subspan(bound);
    Dict extra;
    for (const auto& [key, value] : arguments.keywords) {
      if (macro.takes_caller && key.string() == "caller") {
        scope.Set("caller", value);
      } else if (std::ranges::find(open, key.string(), &Macro::Parameter::name) == open.end()) {
        if (!macro.takes_kwargs) Fail("'{}' takes no argument '{}'", macro.name, key.string());
        extra.Set(key, value);
      }
    }
    if (macro.takes_kwargs) scope.Set("kwargs", Value(std::move(extra)));
  }

  static Value NotPassed(const std::string& name) {
    return Value::Undefined("'" + name + "' was not passed to the macro");
  }

  Evaluator& evaluator_;
  std::string out_;
};

}  // namespace

std::string Render(const Body& body, const Dict& variables) {
  Evaluator evaluator(variables);
  Renderer renderer(evaluator);
  Scope scope(nullptr);
  try {
    return renderer.TextOf([&] { renderer.Run(body, scope); });
  } catch (const TemplateError& error) {
    Fail("line {}: {}", evaluator.line(), error.what());
  }
}

}  // namespace waybill::jinja
