// Stands in for libFuzzer in the other builds: runs a target once on each file that is named.
#include <fmt/base.h>

#include <fstream>
#include <iterator>
#include <span>
#include <string>

#include "harness.h"

int main(int argc, char** argv) {
  for (const char* path : std::span(argv, argc).subspan(1)) {
    fmt::println(stderr, "Running: {}", path);
    std::ifstream file(path, std::ios::binary);
    waybill::fuzz::Require(file.is_open(), "the input can be read");
    waybill::fuzz::Run(std::string(std::istreambuf_iterator(file), {}));
  }
}
