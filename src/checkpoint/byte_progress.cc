#include "checkpoint/byte_progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <indicators/progress_bar.hpp>
#include <iostream>
#include <utility>

namespace waybill {
namespace {

constexpr uint64_t kLargeFileBytes = 100'000'000;  // A smaller file gets only its first line.

std::string Size(uint64_t bytes) {
  if (bytes < 1'000'000) return fmt::format("{:.1f} kB", bytes / 1e3);
  if (bytes < 1'000'000'000) return fmt::format("{:.1f} MB", bytes / 1e6);
  return fmt::format("{:.1f} GB", bytes / 1e9);
}

}  // namespace

ByteProgress::ByteProgress(std::string_view verb, std::string file, uint64_t done_bytes,
                           uint64_t total_bytes)
    : file_(std::move(file)), total_bytes_(total_bytes), shown_percent_(Percent(done_bytes)) {
  std::cerr << fmt::format("{} {} ({}{})\n", verb, file_, Size(total_bytes),
                           done_bytes > 0 ? ", resuming at " + Size(done_bytes) : "");
  if (total_bytes < kLargeFileBytes || isatty(STDERR_FILENO) == 0) return;
  namespace option = indicators::option;
  bar_ = std::make_unique<indicators::ProgressBar>(option::Stream{std::cerr}, option::BarWidth{40},
                                                   option::ShowPercentage{true},
                                                   option::ShowElapsedTime{true});
}

ByteProgress::~ByteProgress() {
  if (bar_ && !bar_->is_completed()) std::cerr << '\n';
}

void ByteProgress::Advance(uint64_t done_bytes) {
  const int percent = Percent(done_bytes);
  if (percent <= shown_percent_ || total_bytes_ < kLargeFileBytes) return;
  if (bar_) {
    bar_->set_progress(percent);
  } else if (percent / 20 > shown_percent_ / 20) {
    std::cerr << fmt::format("  {}: {}%\n", file_, percent);
  }
  shown_percent_ = percent;
}

int ByteProgress::Percent(uint64_t done_bytes) const {
  return total_bytes_ == 0 ? 100 : static_cast<int>(100.0 * done_bytes / total_bytes_);
}

}  // namespace waybill
