#include "text/jinja/budget.h"

#include <algorithm>

#include "text/jinja/error.h"

namespace waybill::jinja {
namespace {

thread_local Budget* current = nullptr;

struct HeldText {
  explicit HeldText(std::string characters) : text(std::move(characters)) { Hold(text.capacity()); }
  ~HeldText() { Release(text.capacity()); }
  HeldText(const HeldText&) = delete;
  HeldText& operator=(const HeldText&) = delete;

  const std::string text;
};

}  // namespace

Budget::Budget() { current = this; }

Budget::~Budget() { current = nullptr; }

void Budget::FitToInput() {
  work_left_ = std::min(work_left_, kLeastWork + kWorkPerInputByte * held_bytes_);
}

void Spend(size_t work) {
  if (current == nullptr) return;
  current->work_left_ -= static_cast<int64_t>(work);
  if (current->work_left_ < 0) Fail("rendering takes too much work for an input of this size");
}

void Hold(size_t bytes) {
  if (current == nullptr) return;
  if (std::cmp_greater(bytes, kMaxHeldBytes - current->held_bytes_)) {
    Fail("the template's values take more than {} MiB", kMaxHeldBytes >> 20);
  }
  SpendOnBytes(bytes);
  current->held_bytes_ += static_cast<int64_t>(bytes);
}

void Release(size_t bytes) noexcept {
  if (current != nullptr) current->held_bytes_ -= static_cast<int64_t>(bytes);
}

std::shared_ptr<const std::string> MakeHeldText(std::string text) {
  const auto held = MakeHeld<HeldText>(std::move(text));
  return {held, &held->text};
}

}  // namespace waybill::jinja
