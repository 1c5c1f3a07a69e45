#include "text/jinja/methods.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "text/jinja/access.h"
#include "text/jinja/formatting.h"
#include "text/jinja/limits.h"
#include "text/jinja/object.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

enum class Side { kLeft, kRight };

Characters CharactersOf(const Value& value) {
  return value.is_none() ? Characters() : Characters(value.string());
}

Value ListOf(const std::vector<std::string_view>& parts, Type type = Type::kList) {
  return Value(Items(parts.begin(), parts.end()), type);
}

template <auto Function>
Value OfText(const Value& self, const Arguments& arguments) {
  arguments.RequireNone();
  return Value(Function(self.string()));
}

template <auto Predicate>
bool AllAre(std::string_view text) {
  return !text.empty() && std::ranges::all_of(Decode(text), Predicate);
}

template <auto Function>
Value Stripped(const Value& self, const Arguments& arguments) {
  return Value(Function(self.string(), CharactersOf(arguments.Bind({{"chars", Value()}})[0])));
}

template <auto Function>
Value Parts(const Value& self, const Arguments& arguments) {
  const auto [separator, count] = arguments.Bind({{"sep", Value()}, {"maxsplit", Value(-1)}});
  return ListOf(Function(self.string(), CharactersOf(separator), count.index()));
}

Value Lines(const Value& self, const Arguments& arguments) {
  return ListOf(SplitLines(self.string(), arguments.Bind({{"keepends", Value()}})[0].truth()));
}

template <Side From>
Value Partition(const Value& self, const Value& separator) {
  const auto split = From == Side::kLeft ? Split : SplitRight;
  std::vector<std::string_view> parts = split(self.string(), separator.string(), 1);
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, separator.string());
  } else {
    parts.insert(From == Side::kLeft ? parts.end() : parts.begin(), 2, "");
  }
  return ListOf(parts, Type::kTuple);
}

// The arguments (sub, start, end) of a search.
struct Search {
  Search(const Value& self, const Arguments& arguments) {
    const auto [sub, start, end] = arguments.Bind({{"sub"}, {"start", Value()}, {"end", Value()}});
    wanted = sub;
    window = start.is_none() && end.is_none() ? self : GetSlice(self, start, end, {});
    if (!start.is_none()) skipped = Size(GetSlice(self, {}, start, {}));
  }

  Value wanted;
  Value window;
  size_t skipped = 0;
};

template <Side At>
Value HasAffix(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const auto matches = [&text = search.window.string()](const Value& affix) {
    return At == Side::kLeft ? text.starts_with(affix.string()) : text.ends_with(affix.string());
  };
  if (search.wanted.type() != Type::kTuple) return Value(matches(search.wanted));
  return Value(std::ranges::any_of(search.wanted.items(), matches));
}

template <Side From>
Value Find(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const std::string_view text = search.window.string();
  const std::string& wanted = search.wanted.string();
  const size_t at = From == Side::kLeft ? FindText(text, wanted) : FindLastText(text, wanted);
  return at == kNowhere ? Value(-1) : Value(search.skipped + Length(text.substr(0, at)));
}

template <Side From>
Value IndexOfText(const Value& self, const Arguments& arguments) {
  Value index = Find<From>(self, arguments);
  if (index.integer() < 0) Fail("the substring is not found");
  return index;
}

Value CountText(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  if (search.wanted.string().empty()) return Value(Size(search.window) + 1);
  return Value(Split(search.window.string(), search.wanted.string(), -1).size() - 1);
}

std::string_view RemovePrefix(const Value& self, const Value& prefix) {
  const std::string_view text = self.string();
  return text.substr(text.starts_with(prefix.string()) ? prefix.string().size() : 0);
}

std::string_view RemoveSuffix(const Value& self, const Value& suffix) {
  const std::string_view text = self.string();
  return text.substr(0,
                     text.size() - (text.ends_with(suffix.string()) ? suffix.string().size() : 0));
}

Value Replaced(const Value& self, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", Value(-1)}});
  return Value(Replace(self.string(), from.string(), to.string(), count.index()));
}

std::string Join(const Value& self, const Value& parts) {
  std::string text;
  std::string_view separator;
  for (const Value& part : Elements(parts)) {
    Append(text, std::exchange(separator, self.string()));
    Append(text, part.string());
  }
  return text;
}

template <Side To>
Value Justified(const Value& self, const Arguments& arguments) {
  const auto [width, fill] = arguments.Bind({{"width"}, {"fillchar", Value(" ")}});
  const std::string padding = Repeat(fill.string(), width.index() - Size(self));
  return Value(To == Side::kLeft ? self.string() + padding : padding + self.string());
}

Value Formatted(const Value& self, const Arguments& arguments) {
  return Value(FormatBraces(self.string(), arguments));
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", OfText<Capitalize>},
    {"count", CountText},
    {"endswith", HasAffix<Side::kRight>},
    {"find", Find<Side::kLeft>},
    {"format", Formatted},
    {"index", IndexOfText<Side::kLeft>},
    {"isalnum", OfText<AllAre<IsAlphanumeric>>},
    {"isalpha", OfText<AllAre<IsLetter>>},
    {"isdigit", OfText<AllAre<IsDigit>>},
    {"islower", OfText<IsLowerCase>},
    {"isspace", OfText<AllAre<IsSpace>>},
    {"isupper", OfText<IsUpperCase>},
    {"join", Unary<Join>},
    {"ljust", Justified<Side::kLeft>},
    {"lower", OfText<Lower>},
    {"lstrip", Stripped<StripLeft>},
    {"partition", Unary<Partition<Side::kLeft>>},
    {"removeprefix", Unary<RemovePrefix>},
    {"removesuffix", Unary<RemoveSuffix>},
    {"replace", Replaced},
    {"rfind", Find<Side::kRight>},
    {"rindex", IndexOfText<Side::kRight>},
    {"rjust", Justified<Side::kRight>},
    {"rpartition", Unary<Partition<Side::kRight>>},
    {"rsplit", Parts<SplitRight>},
    {"rstrip", Stripped<StripRight>},
    {"split", Parts<Split>},
    {"splitlines", Lines},
    {"startswith", HasAffix<Side::kLeft>},
    {"strip", Stripped<Strip>},
    {"title", OfText<Title>},
    {"upper", OfText<Upper>},
};

Value Copy(const Value& self) { return self; }

int64_t CountItem(const Value& self, const Value& item) {
  return std::ranges::count(self.items(), item);
}

int64_t IndexOfItem(const Value& self, const Value& item) {
  const auto found = std::ranges::find(self.items(), item);
  if (found == self.items().end()) Fail("the item is not in the list");
  return found - self.items().begin();
}

constexpr Builtin kListMethods[] = {
    {"copy", Nullary<Copy>},
    {"count", Unary<CountItem>},
    {"index", Unary<IndexOfItem>},
};

Value Get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind({{"key"}, {"default", Value()}});
  const Value* item = self.dict().Find(key);
  return item != nullptr ? *item : fallback;
}

Value Column(const Value& self, Value Dict::Entry::* column, Type type) {
  Items items;
  for (const Dict::Entry& entry : self.dict()) items.push_back(entry.*column);
  return Value(std::move(items), type);
}

Value Keys(const Value& self) { return Column(self, &Dict::Entry::key, Type::kDictKeys); }
Value Values(const Value& self) { return Column(self, &Dict::Entry::value, Type::kDictValues); }
Value Entries(const Value& self) { return Value(Pairs(self.dict()), Type::kDictItems); }

constexpr Builtin kDictMethods[] = {
    {"copy", Nullary<Copy>},     {"get", Get}, {"items", Nullary<Entries>}, {"keys", Nullary<Keys>},
    {"values", Nullary<Values>},
};

constexpr std::string_view kListMutators[] = {"append", "clear",  "extend",  "insert",
                                              "pop",    "remove", "reverse", "sort"};
constexpr std::string_view kDictMutators[] = {"clear", "pop", "popitem", "setdefault", "update"};

std::optional<Value> FindAmong(std::span<const Builtin> methods,
                               std::span<const std::string_view> mutators, const Value& self,
                               std::string_view name) {
  if (const Builtin* method = FindBuiltin(methods, name)) {
    return MakeFunction([=](const Arguments& arguments) { return method->apply(self, arguments); },
                        self.depth());
  }
  if (std::ranges::find(mutators, name) == mutators.end()) return std::nullopt;
  return Value::Undefined(std::string(name) + "() changes its object, which a template may not do");
}

}  // namespace

std::optional<Value> FindMethod(const Value& self, std::string_view name) {
  if (self.is_string()) return FindAmong(kStringMethods, {}, self, name);
  if (self.is_dict()) return FindAmong(kDictMethods, kDictMutators, self, name);
  if (self.is_indexable()) return FindAmong(kListMethods, kListMutators, self, name);
  return std::nullopt;
}

}  // namespace waybill::jinja
