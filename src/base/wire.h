// Plain values as bytes, for other processes of the same program. A struct travels field by field
// without being described here, so a new field can never be left behind.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "base/errors.h"

namespace waybill::wire {

// Appends a value to `out`, or takes one from the front of `in`. Specialise it for a class that is
// neither trivially copyable nor an aggregate.
template <class T>
struct Codec;

template <class T>
void Put(std::string& out, const T& value) {
  Codec<T>::Put(out, value);
}

template <class T>
T Take(std::string_view& in) {
  return Codec<T>::Take(in);
}

template <class T>
std::string Encode(const T& value) {
  std::string out;
  Put(out, value);
  return out;
}

inline void Expect(bool well_formed) {
  if (!well_formed) throw Error("a malformed message came from another process");
}

// Throws Error unless the bytes are exactly one value.
template <class T>
T Decode(std::string_view in) {
  T value = Take<T>(in);
  Expect(in.empty());
  return value;
}

constexpr int kMaxFields = 12;

struct AnyField {
  template <class T>
  operator T() const {  // NOLINT(google-explicit-constructor)
    std::abort();       // Never called, but Clang wants a body for a local type.
  }
};

template <class T, class... Fields>
consteval int FieldCount() {
  if constexpr (requires { T{Fields()..., AnyField()}; }) {
    return FieldCount<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
auto FieldsOf([[maybe_unused]] T& value) {
  constexpr int kCount = FieldCount<std::remove_const_t<T>>();
  static_assert(kCount <= kMaxFields, "group some fields in a struct, or add a case");
  // clang-format off
  if constexpr (kCount == 0) return std::tuple<>();
  if constexpr (kCount == 1) { auto& [a] = value; return std::tie(a); }
  if constexpr (kCount == 2) { auto& [a,b] = value; return std::tie(a,b); }
  if constexpr (kCount == 3) { auto& [a,b,c] = value; return std::tie(a,b,c); }
  if constexpr (kCount == 4) { auto& [a,b,c,d] = value; return std::tie(a,b,c,d); }
  if constexpr (kCount == 5) { auto& [a,b,c,d,e] = value; return std::tie(a,b,c,d,e); }
  if constexpr (kCount == 6) { auto& [a,b,c,d,e,f] = value; return std::tie(a,b,c,d,e,f); }
  if constexpr (kCount == 7) { auto& [a,b,c,d,e,f,g] = value; return std::tie(a,b,c,d,e,f,g); }
  if constexpr (kCount == 8) { auto& [a,b,c,d,e,f,g,h] = value; return std::tie(a,b,c,d,e,f,g,h); }
  if constexpr (kCount == 9) {
    auto& [a,b,c,d,e,f,g,h,i] = value; return std::tie(a,b,c,d,e,f,g,h,i); }
  if constexpr (kCount == 10) {
    auto& [a,b,c,d,e,f,g,h,i,j] = value; return std::tie(a,b,c,d,e,f,g,h,i,j); }
  if constexpr (kCount == 11) {
    auto& [a,b,c,d,e,f,g,h,i,j,k] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k); }
  if constexpr (kCount == 12) {
    auto& [a,b,c,d,e,f,g,h,i,j,k,l] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l); }
  // clang-format on
}

// False for a flag, which must be checked as it is taken, and for padding, which holds stale bytes.
template <class T>
consteval bool IsPlain() {
  if constexpr (std::is_class_v<T> && std::is_aggregate_v<T>) {
    if constexpr (FieldCount<T>() <= kMaxFields) {
      using Fields = decltype(FieldsOf(std::declval<T&>()));
      return []<class... Field>(std::type_identity<std::tuple<Field&...>>) {
        return (IsPlain<Field>() && ...) && (sizeof(Field) + ... + 0) == sizeof(T);
      }(std::type_identity<Fields>());
    }
  }
  return !std::is_same_v<T, bool> && !requires(T optional) { optional.has_value(); };
}

// It travels as its own bytes.
template <class T>
concept Flat = std::is_trivially_copyable_v<T> && IsPlain<T>();

inline void TakeBytes(std::string_view& in, void* to, size_t bytes) {
  Expect(bytes <= in.size());
  if (bytes > 0) std::memcpy(to, in.data(), bytes);
  in.remove_prefix(bytes);
}

template <class T>
struct Codec {
  static void Put(std::string& out, const T& value) {
    if constexpr (Flat<T>) {
      out.append(reinterpret_cast<const char*>(&value), sizeof(T));
    } else {
      std::apply([&](const auto&... field) { (wire::Put(out, field), ...); }, FieldsOf(value));
    }
  }

  static T Take(std::string_view& in) {
    T value{};
    if constexpr (Flat<T>) {
      TakeBytes(in, &value, sizeof(T));
    } else {
      std::apply([&]<class... Field>(Field&... field) { ((field = wire::Take<Field>(in)), ...); },
                 FieldsOf(value));
    }
    return value;
  }
};

template <>
struct Codec<bool> {
  static void Put(std::string& out, bool value) { out.push_back(value); }

  static bool Take(std::string_view& in) {
    const auto byte = wire::Take<uint8_t>(in);
    Expect(byte <= 1);
    return byte == 1;
  }
};

template <class List, class Item = List::value_type>
struct ListCodec {
  static void Put(std::string& out, const List& list) {
    wire::Put(out, static_cast<uint32_t>(list.size()));
    if constexpr (Flat<Item>) {
      out.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(Item));
    } else {
      for (const Item& item : list) wire::Put(out, item);
    }
  }

  static List Take(std::string_view& in) {
    const size_t count = wire::Take<uint32_t>(in);
    Expect(count <= in.size());
    List list;
    if constexpr (Flat<Item>) {
      list.resize(count);
      TakeBytes(in, list.data(), count * sizeof(Item));
    } else {
      for (size_t i = 0; i < count; ++i) list.push_back(wire::Take<Item>(in));
    }
    return list;
  }
};

template <>
struct Codec<std::string> : ListCodec<std::string> {};

template <class T>
struct Codec<std::vector<T>> : ListCodec<std::vector<T>> {};

template <class T>
struct Codec<std::optional<T>> {
  static void Put(std::string& out, const std::optional<T>& value) {
    wire::Put(out, value.has_value());
    if (value) wire::Put(out, *value);
  }

  static std::optional<T> Take(std::string_view& in) {
    if (!wire::Take<bool>(in)) return std::nullopt;
    return wire::Take<T>(in);
  }
};

template <class... Kinds>
struct Codec<std::variant<Kinds...>> {
  using Variant = std::variant<Kinds...>;

  static void Put(std::string& out, const Variant& value) {
    wire::Put(out, static_cast<uint8_t>(value.index()));
    std::visit([&](const auto& held) { wire::Put(out, held); }, value);
  }

  static Variant Take(std::string_view& in) {
    const size_t index = wire::Take<uint8_t>(in);
    Expect(index < sizeof...(Kinds));
    Variant value;
    size_t kind = 0;
    ((kind++ == index ? void(value = wire::Take<Kinds>(in)) : void()), ...);
    return value;
  }
};

}  // namespace waybill::wire
