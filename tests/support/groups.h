// Ranks as threads, joined over loopback. A program that includes this links waybill_parallel.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "parallel/group/group.h"

namespace waybill {

// Waits for all, and throws what the lowest rank has thrown.
inline void OnEachRank(int ranks, const std::function<void(int)>& work) {
  std::vector<std::future<void>> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async, work, rank));
  }
  for (std::future<void>& thread : threads) thread.get();
}

// By rank. The default timeout is one that no loaded machine reaches.
inline std::vector<std::shared_ptr<Group>> MakeGroups(int ranks, double timeout = 600) {
  Descriptor listener = Listen("127.0.0.1", 0);
  const int port = PortOf(listener);
  std::vector<std::shared_ptr<Group>> groups(ranks);
  OnEachRank(ranks, [&](int rank) {
    const GroupOptions options{.rank = rank,
                               .ranks = ranks,
                               .port = port,
                               .timeout = std::chrono::duration<double>(timeout)};
    groups[rank] = std::make_shared<Group>(options, rank == 0 ? std::move(listener) : Descriptor());
  });
  return groups;
}

}  // namespace waybill
