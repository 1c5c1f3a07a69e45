// A parsed template.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/jinja/value.h"

namespace waybill::jinja {

using BinaryOperator = Value (*)(const Value&, const Value&);

struct Expression {
  // After each kind, its operands.
  enum class Kind {
    kLiteral,
    kVariable,
    kList,          // items...
    kTuple,         // items...
    kDict,          // key, value, key, value...
    kAttribute,     // object
    kItem,          // object, key
    kSlice,         // object, start, stop, step
    kCall,          // function, arguments...
    kFilter,        // value, arguments...
    kTest,          // value, arguments...
    kKeyword,       // value. An argument: name=value
    kSplat,         // list. An argument: *list
    kKeywordSplat,  // mapping. An argument: **mapping
    kNot,           // value
    kNegate,        // value
    kAffirm,        // value
    kAnd,           // left, right
    kOr,            // left, right
    kBinary,        // left, right
    kChain,         // first, links... As in a < b <= c
    kLink,          // right. One comparison of a chain
    kConditional,   // then, condition, otherwise
  };

  Kind kind = Kind::kLiteral;
  int line = 0;
  int height = 0;
  std::vector<Expression> operands;
  std::string name;                    // Of a variable, attribute, filter, test or keyword.
  Value literal;                       // Of a kLiteral.
  BinaryOperator operation = nullptr;  // Of a kBinary or kLink.
};

// The variable through which a block's text reaches its filters. No template can spell it.
constexpr std::string_view kBlockText = "block text";

struct Statement;
using Body = std::vector<Statement>;

struct Print {
  Expression value;
};

struct If {
  struct Branch {
    Expression condition;
    Body body;
  };
  std::vector<Branch> branches;
  Body otherwise;
};

// A target, here and below, is a kVariable, a namespace's kAttribute or a kTuple of targets.
struct For {
  Expression target;
  Expression iterable;
  std::optional<Expression> condition;
  bool recursive = false;
  Body body;
  Body otherwise;
};

// How a statement ends, and so also {% break %} and {% continue %}.
enum class Flow { kOn, kBreak, kContinue };

struct Set {
  Expression target;
  Expression value;
};

// {% set target | filters %}, or without a target {% filter filters %}.
struct Capture {
  std::optional<Expression> target;
  Expression filters;  // Of kBlockText.
  Body body;
};

// {% with %}, and {% generation %}, which marks text for training and renders as a bare scope.
struct With {
  std::vector<Set> assignments;
  Body body;
};

struct Macro {
  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };
  std::string name;
  std::vector<Parameter> parameters;
  // A macro takes extra arguments only if its body mentions the variable that holds them.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool takes_caller = false;
  Body body;
};

struct CallBlock {
  Expression call;
  Macro caller;
};

struct Statement {
  int line = 0;
  std::variant<Print, If, For, Flow, Set, Capture, With, Macro, CallBlock> action;
};

}  // namespace waybill::jinja
