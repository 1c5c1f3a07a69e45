#include "text/jinja/sequence_filters.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "text/jinja/access.h"
#include "text/jinja/filters.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/tests.h"

namespace waybill::jinja {
namespace {

Value Generator(Items items) { return Value(std::move(items), Type::kGenerator); }

Value NoItem() { return Value::Undefined("the sequence is empty"); }

// Follows a path such as "function.name" or "calls.0"; None is the empty path.
Value Follow(Value value, const Value& path, const Value& fallback = {}) {
  SpendOnItems(1);
  if (path.is_none()) return value;
  const std::string steps = Str(path);
  for (const std::string_view step : Split(steps, ".", -1)) {
    const std::optional<Int> index = ParseInt(step, 10);
    value = GetItem(value, index ? Value(*index) : Value(step));
    if (value.is_undefined() && !fallback.is_none()) value = fallback;
  }
  return value;
}

Value SortKey(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = Follow(item, path);
  return key.is_string() && !case_sensitive.truth() ? Value(Lower(key.string())) : key;
}

Value SortedBy(const Items& items, const Items& keys, bool reverse) {
  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return Order(keys[reverse ? b : a], keys[reverse ? a : b]) < 0;
  });
  Items sorted;
  for (const size_t i : order) sorted.push_back(items[i]);
  return Value(std::move(sorted));
}

Value Sort(const Value& value, const Arguments& arguments) {
  const auto [reverse, case_sensitive, attribute] =
      arguments.Bind({{"reverse", Value()}, {"case_sensitive", Value()}, {"attribute", Value()}});
  Items paths = {attribute};
  if (attribute.is_string()) {
    const std::vector<std::string_view> parts = Split(attribute.string(), ",", -1);
    paths = Items(parts.begin(), parts.end());
  }
  const Elements elements(value);
  Items keys;
  for (const Value& item : elements) {
    Items key;
    for (const Value& path : paths) key.push_back(SortKey(item, path, case_sensitive));
    keys.emplace_back(std::move(key));
  }
  return SortedBy(elements.items(), keys, reverse.truth());
}

Value SortDict(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] =
      arguments.Bind({{"case_sensitive", Value()}, {"by", Value("key")}, {"reverse", Value()}});
  if (by.string() != "key" && by.string() != "value") Fail("dictsort sorts by 'key' or 'value'");
  const Items pairs = Pairs(value.dict());
  Items keys;
  for (const Value& pair : pairs) {
    keys.push_back(SortKey(pair.items()[by.string() == "key" ? 0 : 1], {}, case_sensitive));
  }
  return SortedBy(pairs, keys, reverse.truth());
}

Value Unique(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] =
      arguments.Bind({{"case_sensitive", Value()}, {"attribute", Value()}});
  Dict seen;
  Items unique;
  for (const Value& item : Elements(value)) {
    seen.Set(SortKey(item, path, case_sensitive), {});
    if (seen.size() > unique.size()) unique.push_back(item);
  }
  return Generator(std::move(unique));
}

template <auto Beats>
Value Extreme(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] =
      arguments.Bind({{"case_sensitive", Value()}, {"attribute", Value()}});
  Value best = NoItem();
  std::optional<Value> best_key;
  for (const Value& item : Elements(value)) {
    Value key = SortKey(item, path, case_sensitive);
    if (best_key && !Beats(key, *best_key).truth()) continue;
    best = item;
    best_key = std::move(key);
  }
  return best;
}

Value Sum(const Value& value, const Arguments& arguments) {
  auto [path, total] = arguments.Bind({{"attribute", Value()}, {"start", Value(0)}});
  for (const Value& item : Elements(value)) total = Add(total, Follow(item, path));
  return total;
}

Value Join(const Value& value, const Arguments& arguments) {
  const auto [between, path] = arguments.Bind({{"d", Value("")}, {"attribute", Value()}});
  const std::string glue = Str(between);
  std::string text;
  std::string_view separator;
  for (const Value& item : Elements(value)) {
    Append(text, std::exchange(separator, glue));
    Append(text, Str(Follow(item, path)));
  }
  return Value(std::move(text));
}

Value Map(const Value& value, const Arguments& arguments) {
  Items mapped;
  if (!value.truth()) return Generator({});
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.Bind({{"attribute"}, {"default", Value()}});
    for (const Value& item : Elements(value)) mapped.push_back(Follow(item, path, fallback));
  } else {
    const std::string& filter = arguments.positional[0].string();
    const Arguments rest = arguments.After(1);
    for (const Value& item : Elements(value)) mapped.push_back(ApplyFilter(filter, item, rest));
  }
  return Generator(std::move(mapped));
}

Value Filtered(const Value& value, const Value& path, const Arguments& test, bool wanted) {
  if (!value.truth()) return Generator({});
  const bool named = !test.positional.empty();
  const Arguments rest = test.After(named ? 1 : 0);
  Items kept;
  for (const Value& item : Elements(value)) {
    const Value part = Follow(item, path);
    const bool passes = named ? ApplyTest(test.positional[0].string(), part, rest) : part.truth();
    if (passes == wanted) kept.push_back(item);
  }
  return Generator(std::move(kept));
}

template <bool Wanted>
Value Select(const Value& value, const Arguments& arguments) {
  return Filtered(value, {}, arguments, Wanted);
}

template <bool Wanted>
Value SelectByAttribute(const Value& value, const Arguments& arguments) {
  const Arguments test = arguments.After(1);
  return Filtered(value, arguments.positional[0], test, Wanted);
}

Value Batch(const Value& value, const Arguments& arguments) {
  const auto [count, fill] = arguments.Bind({{"linecount"}, {"fill_with", Value()}});
  if (count.index() < 1) Fail("a batch needs at least one item");
  const size_t size = count.index();
  Items batches;
  Items batch;
  for (const Value& item : Elements(value)) {
    if (batch.size() == size) batches.emplace_back(std::exchange(batch, {}));
    batch.push_back(item);
  }
  if (!batch.empty() && !fill.is_none()) {
    CheckItems(size);
    batch.resize(size, fill);
  }
  if (!batch.empty()) batches.emplace_back(std::move(batch));
  return Generator(std::move(batches));
}

Value First(const Value& value) {
  if (value.is_string()) return GetItem(value, Value(0));
  const Elements elements(value.type() == Type::kGenerator ? Value(value.Consume(1)) : value);
  return elements.items().empty() ? NoItem() : elements.items().front();
}

Value Last(const Value& value) {
  if (value.is_string()) return GetItem(value, Value(-1));
  return Size(value) == 0 ? NoItem() : Elements(value).items().back();
}

Value List(const Value& value) { return Value(Elements(value).items()); }

Value Reverse(const Value& value) {
  if (value.is_string()) return GetSlice(value, {}, {}, Value(-1));
  Items items = Elements(value).items();
  std::ranges::reverse(items);
  return Value(std::move(items), value.type() == Type::kGenerator ? Type::kList : Type::kGenerator);
}

Value Entries(const Value& value) {
  return Generator(value.is_undefined() ? Items() : Pairs(value.dict()));
}

constexpr Builtin kFilters[] = {
    {"batch", Batch},
    {"count", Nullary<Size>},
    {"dictsort", SortDict},
    {"first", Nullary<First>},
    {"items", Nullary<Entries>},
    {"join", Join},
    {"last", Nullary<Last>},
    {"length", Nullary<Size>},
    {"list", Nullary<List>},
    {"map", Map},
    {"max", Extreme<Greater>},
    {"min", Extreme<Less>},
    {"reject", Select<false>},
    {"rejectattr", SelectByAttribute<false>},
    {"reverse", Nullary<Reverse>},
    {"select", Select<true>},
    {"selectattr", SelectByAttribute<true>},
    {"sort", Sort},
    {"sum", Sum},
    {"unique", Unique},
};

}  // namespace

std::span<const Builtin> SequenceFilters() { return kFilters; }

}  // namespace waybill::jinja
