// The time and the memory of one rendering as a whole. Time is counted in units of work, each about
// a nanosecond, so a template fails at the same place on every machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace waybill::jinja {

constexpr int64_t kMaxHeldBytes = int64_t{512} << 20;
constexpr int64_t kLeastWork = int64_t{1} << 28;
constexpr int64_t kWorkPerInputByte = 1024;
constexpr int64_t kMostWork = int64_t{1} << 33;

// While it lives, all that its thread does with values is charged to it: values are made, compared
// and freed in too many places to pass it along. It must outlive the values made meanwhile.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  // Takes what is held by now for the input, and cuts the work that is left to suit its size.
  void FitToInput();

 private:
  friend void Spend(size_t work);
  friend void Hold(size_t bytes);
  friend void Release(size_t bytes) noexcept;

  int64_t work_left_ = kMostWork;
  int64_t held_bytes_ = 0;
};

// These charge the thread's budget, if it has one, and throw TemplateError once it is exhausted.

void Spend(size_t work);
// For evaluating, visiting, comparing or decoding that many things, one by one.
inline void SpendOnItems(size_t count) { Spend(32 * count); }
// For one copy, comparison or hash of a run of bytes.
inline void SpendOnBytes(size_t bytes) { Spend(8 + bytes / 4); }

// Also spends the work of filling them.
void Hold(size_t bytes);
void Release(size_t bytes) noexcept;

// Holds what it allocates.
template <class T>
struct BudgetAllocator {
  using value_type = T;

  BudgetAllocator() = default;
  template <class Other>
  BudgetAllocator(const BudgetAllocator<Other>& /*other*/) {}  // NOLINT(*-explicit-constructor)

  T* allocate(size_t count) {
    Hold(sizeof(T) * count);
    return std::allocator<T>().allocate(count);
  }

  void deallocate(T* items, size_t count) noexcept {
    std::allocator<T>().deallocate(items, count);
    Release(sizeof(T) * count);
  }

  bool operator==(const BudgetAllocator&) const = default;
};

// As std::make_shared, and held for as long as it lives.
template <class T, class... Arguments>
std::shared_ptr<T> MakeHeld(Arguments&&... arguments) {
  return std::allocate_shared<T>(BudgetAllocator<T>(), std::forward<Arguments>(arguments)...);
}

// Likewise, with its characters.
std::shared_ptr<const std::string> MakeHeldText(std::string text);

}  // namespace waybill::jinja
