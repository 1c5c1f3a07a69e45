// What keeps the ranks' states equal while they apply a command. Every rank calls these, in the
// same order.
#pragma once

#include <functional>
#include <string>

#include "parallel/group/group.h"

namespace waybill::control {

// A command that cannot be carried out. The engine is unharmed.
[[noreturn]] void Refuse(const std::string& message);

// Runs `action` on every rank. If it meets bad input or a lack of memory on any, all refuse.
void Together(Group& group, const std::function<void()>& action);

bool OnAnyRank(Group& group, bool own);

}  // namespace waybill::control
