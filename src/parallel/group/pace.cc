#include "parallel/group/pace.h"

#include <algorithm>

#include "base/wire.h"

namespace waybill {
namespace {

struct Turn {
  RankLoad load;
  uint32_t commands = 0;  // Those that have reached the rank.
  uint32_t leaving = 0;
};

}  // namespace

Pace::Pace(std::shared_ptr<Group> group, bool lockstep)
    : group_(std::move(group)), lockstep_(lockstep), commands_(*group_) {}

Round Pace::Next(const RankLoad& load, bool leaving) {
  group_->Check();
  const Turn own{load, static_cast<uint32_t>(commands_.waiting()), leaving};
  Round round{.runs = load.rows > 0, .last = leaving};
  uint32_t commands = own.commands;
  if (lockstep_) {
    for (const std::string& text : group_->Gather(wire::Encode(own))) {
      const auto turn = wire::Decode<Turn>(text);
      round.runs |= turn.load.rows > 0;
      round.loads.push_back(turn.load);
      round.last &= turn.leaving != 0;
      commands = std::min(commands, turn.commands);
    }
  }
  round.commands = commands_.Take(commands);
  // A command, such as to load weights, takes the time that it needs.
  if (round.runs && commands == 0) {
    group_->StartStep();
  } else {
    group_->EndStep();
  }
  if (!round.runs && !round.last && commands == 0) {
    lockstep_ ? group_->RestTogether() : group_->Rest();
    group_->StartStep();
  }
  return round;
}

}  // namespace waybill
