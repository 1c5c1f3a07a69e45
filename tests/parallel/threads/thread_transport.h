#pragma once

#include <memory>
#include <vector>

#include "device/exchange.h"

namespace waybill {

// One for each rank, where ranks are threads of this process. A rank whose transport is stopped,
// has thrown or is destroyed is lost to the others.
std::vector<std::unique_ptr<Transport>> MakeThreadTransports(int ranks);

}  // namespace waybill
