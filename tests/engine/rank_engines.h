#pragma once

#include <memory>
#include <vector>

#include "engine/ranks/ranks.h"
#include "support/groups.h"
#include "thread_transport.h"

namespace waybill {

// The engines of a group whose ranks are threads.
class RankEngines {
 public:
  explicit RankEngines(const EngineOptions& options)
      : transports_(MakeThreadTransports(options.parallel.ranks)),
        groups_(MakeGroups(options.parallel.ranks)),
        engines_(groups_.size()) {
    OnEachRank(size(), [&](int rank) {
      engines_[rank] = MakeRankEngine(options, groups_[rank], transports_[rank].get());
    });
  }

  ~RankEngines() {
    OnEachRank(size(), [this](int rank) { engines_[rank].reset(); });
  }

  int size() const { return static_cast<int>(engines_.size()); }
  Engine& operator[](int rank) const { return *engines_[rank]; }

 private:
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<std::shared_ptr<Group>> groups_;
  std::vector<std::unique_ptr<Engine>> engines_;
};

}  // namespace waybill
