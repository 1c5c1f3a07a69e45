// Changing bytes at random seldom leaves valid JSON, so most changes swap or add a whole value. The
// text need not be JSON throughout: only brackets, commas and quotes count.
#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

// clang-format off
constexpr auto kEdgeValues = std::to_array<std::string_view>({
    "null", "true", "false", "[]", "{}", "[[]]", "[null]", "[{}]", R"("")", R"("\u0000")",
    R"("é世😀")", "0", "1", "2", "3", "-1", "-2", "128", "255", "256", "65535", "65536", "1000000",
    "2147483647", "2147483648", "-2147483648", "4294967296", "4611686018427387904",
    "9223372036854775807", "-9223372036854775808", "18446744073709551615", "0.5", "1.0", "-0.0",
    "1e-45", "1e-320", "1e19", "1e39", "1e308", "-1e308", "NaN", "-Infinity"});
// clang-format on

// The lines of libFuzzer's -dict, each in quotes.
std::vector<std::string>& Words() {
  static std::vector<std::string> words = {R"("a")"};
  return words;
}

// The length of the value or member that `text` begins with.
size_t ValueLength(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"') in_string = !in_string;
    if (in_string) {
      at += byte == '\\';
    } else if (byte == '[' || byte == '{') {
      ++depth;
    } else if (byte == ']' || byte == '}' || byte == ',') {
      if (depth == 0) return at;
      depth -= byte != ',';
    }
  }
  return text.size();
}

class Mutator {
 public:
  Mutator(std::string text, unsigned seed) : text_(std::move(text)), random_(seed) {}

  std::string Mutate() && {
    const size_t change = Below(8);
    if (change < 3) {
      const size_t at = After(change == 0 ? "[" : ":");
      text_.replace(at, ValueAt(at).size(), AnyValue());
    } else if (change < 6) {
      const size_t at = After("{");
      const std::string member = Words()[Below(Words().size())] + ':' + AnyValue();
      text_.insert(at, text_[at] == '}' ? member : member + ',');
    } else {
      const size_t at = After("[{,");
      const std::string item(ValueAt(at));
      change == 6 ? text_.erase(at, item.size() + 1) : text_.insert(at, item + ',');
    }
    return std::move(text_);
  }

 private:
  size_t Below(size_t bound) { return random_() % bound; }

  // The place after one of those marks, or else the start.
  size_t After(std::string_view marks) {
    const size_t mark = text_.find_first_of(marks, Below(text_.size()));
    return (mark == std::string::npos ? text_.find_first_of(marks) : mark) + 1;
  }

  std::string_view ValueAt(size_t at) const {
    const std::string_view rest = std::string_view(text_).substr(at);
    return rest.substr(0, ValueLength(rest));
  }

  std::string AnyValue() {
    const size_t kind = Below(8);
    if (kind == 0) return '[' + AnyValue() + ']';
    if (kind == 1) return Words()[Below(Words().size())];
    if (kind == 2) return std::string(ValueAt(After(":[")));
    return std::string(kEdgeValues[Below(kEdgeValues.size())]);
  }

  std::string text_;
  std::mt19937 random_;
};

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  constexpr std::string_view kFlag = "-dict=";
  for (const std::string_view argument : std::span(*argv, *argc)) {
    if (!argument.starts_with(kFlag)) continue;
    std::ifstream file(std::string(argument.substr(kFlag.size())));
    for (std::string word; std::getline(file, word);) Words().push_back(word);
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (size == 0 || seed % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string text = Mutator({data, data + size}, seed).Mutate();
  if (text.empty() || text.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(text, data);
  return text.size();
}
