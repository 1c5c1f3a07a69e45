#include "text/jinja/loop.h"

#include <utility>

#include "text/jinja/error.h"

namespace waybill::jinja {

Loop::Loop(Source source, Recursion recursion, int level)
    : source_(std::move(source)), recursion_(std::move(recursion)), level_(level) {}

std::optional<Value> Loop::Advance() {
  return Has(started_) ? std::optional(drawn_[started_++]) : std::nullopt;
}

void Loop::Close() { *this = Loop(nullptr, nullptr, level_); }

std::optional<Value> Loop::Attribute(std::string_view name) {
  if (!source_) Fail("'loop' is used after its loop has ended");
  if (name == "index0") return Value(started_ - 1);
  if (name == "index") return Value(started_);
  if (name == "first") return Value(started_ == 1);
  if (name == "last") return Value(!Has(started_));
  if (name == "length") return Value(Length());
  if (name == "revindex0") return Value(Length() - started_);
  if (name == "revindex") return Value(Length() - started_ + 1);
  if (name == "depth0") return Value(level_);
  if (name == "depth") return Value(level_ + 1);
  if (name == "previtem" && started_ > 1) return drawn_[started_ - 2];
  if (name == "nextitem" && Has(started_)) return drawn_[started_];
  if (name == "cycle") return MakeFunction(std::bind_front(&Loop::Cycle, shared_from_this()));
  if (name == "changed") return MakeFunction(std::bind_front(&Loop::Changed, shared_from_this()));
  return std::nullopt;
}

Value Loop::Call(const Arguments& arguments) {
  if (!recursion_) Fail("only a running loop that is marked 'recursive' can be called");
  return recursion_(arguments.Bind({{"iterable"}})[0]);
}

bool Loop::Has(size_t index) {
  while (drawn_.size() <= index) {
    std::optional<Value> item = source_();
    if (!item) return false;
    drawn_.push_back(std::move(*item));
  }
  return true;
}

size_t Loop::Length() {
  Has(SIZE_MAX);
  return drawn_.size();
}

Value Loop::Cycle(const Arguments& arguments) const {
  if (arguments.positional.empty()) Fail("loop.cycle() needs values");
  return arguments.positional[(started_ - 1) % arguments.positional.size()];
}

Value Loop::Changed(const Arguments& arguments) {
  if (!source_) Fail("'loop' is used after its loop has ended");
  return Value(std::exchange(last_changed_, arguments.positional) != arguments.positional);
}

}  // namespace waybill::jinja
