#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace indicators {
class ProgressBar;
}  // namespace indicators

namespace waybill {

// Shows work on some bytes, such as a download, on stderr: a bar on a terminal, else a line now and
// then.
class ByteProgress {
 public:
  ByteProgress(std::string_view verb, std::string file, uint64_t done_bytes, uint64_t total_bytes);
  ~ByteProgress();

  void Advance(uint64_t done_bytes);

 private:
  int Percent(uint64_t done_bytes) const;

  std::string file_;
  uint64_t total_bytes_;
  int shown_percent_;
  std::unique_ptr<indicators::ProgressBar> bar_;  // Null unless stderr is a terminal.
};

}  // namespace waybill
