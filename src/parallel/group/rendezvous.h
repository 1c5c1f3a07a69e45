// How ranks find each other: each of the others opens two connections to rank 0.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/group/channel.h"

namespace waybill {

struct GroupOptions {
  int rank = 0;
  int ranks = 1;
  std::string host = "127.0.0.1";  // Where rank 0 listens.
  int port = 0;
  std::string version;
  // The longest that a step may take. A rank may be silent for half as long, and may take ten times
  // as long to arrive.
  std::chrono::duration<double> timeout = std::chrono::seconds(30);
};

// By the rank at the other end. Those that lead nowhere are closed.
struct Contacts {
  std::vector<Channel> messages;
  std::vector<Channel> gathers;  // Apart, so that a step never waits behind a message.
};

// Blocks until all ranks have arrived. `listener` is rank 0's, from Listen(); callers that are no
// ranks are dropped. Throws ConfigError on every rank that has arrived if one differs in its
// version or the number of ranks, arrives twice, or is late.
Contacts Rendezvous(const GroupOptions& options, Descriptor listener);

// The message for a setting that differs between `rank` and rank 0.
std::string Mismatch(std::string_view name, int rank, std::string_view value,
                     std::string_view first_value);

}  // namespace waybill
