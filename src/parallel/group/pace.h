#pragma once

#include <memory>
#include <vector>

#include "device/exchange.h"
#include "parallel/group/commands.h"
#include "parallel/group/group.h"

namespace waybill {

// What a step thread does next, in this order.
struct Round {
  bool runs = false;                  // Whether there is a step, if only to serve others' rows.
  std::vector<RankLoad> loads;        // In lockstep, for Step::loads.
  std::vector<RankCommand> commands;  // To apply after the commit, and to answer.
  bool last = false;
};

// When a rank's step thread runs and when it rests. Ranks that share their experts are in lockstep:
// all get the same rounds, so they apply a command between the same two steps. A replica, or a rank
// alone, goes at its own pace.
class Pace {
 public:
  Pace(std::shared_ptr<Group> group, bool lockstep);

  Group& group() const { return *group_; }
  CommandRelay& commands() { return commands_; }

  // `load` is that of the step that this rank has planned, or empty. A rank that is `leaving` still
  // serves the others, until all are. If there is nothing to do, this first sleeps until Wake() or
  // a command, and the round is empty. Throws Error when the group fails.
  Round Next(const RankLoad& load, bool leaving);

 private:
  std::shared_ptr<Group> group_;
  bool lockstep_;
  CommandRelay commands_;
};

}  // namespace waybill
