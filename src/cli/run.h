#pragma once

#include <string>
#include <vector>

namespace waybill {

// The whole program: takes its arguments and returns its exit status, which is 2 for a bad command
// line and 1 for any other error; `waybill trace` gives 2 for any error and 1 for a difference.
// Results go to stdout, and all else to stderr.
int Run(const std::vector<std::string>& arguments);

}  // namespace waybill
