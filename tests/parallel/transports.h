#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "parallel/ucx_transport.h"
#include "thread_transport.h"

namespace waybill {

using Transports = std::vector<std::unique_ptr<Transport>>;

enum class Wire { kThreads, kUcxSharedMemory, kUcxTcp };

// One for each rank, all in this process and connected.
inline Transports MakeTransports(Wire wire, int ranks) {
  if (wire == Wire::kThreads) return MakeThreadTransports(ranks);
  setenv("UCX_TLS", wire == Wire::kUcxTcp ? "tcp" : "sm", /*overwrite=*/1);
  Transports transports;
  std::vector<std::string> addresses;
  for (int rank = 0; rank < ranks; ++rank) {
    auto transport = MakeUcxTransport(/*loopback_only=*/true);
    addresses.push_back(transport->address());
    transports.push_back(std::move(transport));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    static_cast<UcxTransport&>(*transports[rank]).Connect(rank, addresses);
  }
  unsetenv("UCX_TLS");
  return transports;
}

// Runs body(rank) on a thread for each, and returns what each threw.
inline std::vector<std::string> ErrorsOfRanks(int ranks, const std::function<void(int)>& body) {
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

}  // namespace waybill
