#pragma once

#include <chrono>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"

namespace waybill {

using Clock = std::chrono::steady_clock;

inline double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// A sink's fault costs its own request an update, and the others nothing.
void SendUpdate(const UpdateSink& sink, Update&& update);

// What clients are told once an engine has failed.
inline std::string FailureMessage(const std::string& cause) {
  return "the engine has failed and needs a restart: " + cause;
}

// The sinks of the open requests. They are kept apart from the scheduler, so that every choice can
// still be ended when it has thrown. Not thread-safe.
class Recipients {
 public:
  void Add(RequestId id, int choices, UpdateSink sink, Clock::time_point submitted);
  void NoteStart(RequestId id, Clock::time_point now);
  std::vector<RequestId> OpenRequests() const;

  // Leaves `updates` empty.
  void Deliver(std::vector<Update>& updates);
  void EndAll(const Finish& finish);

 private:
  struct Recipient {
    UpdateSink sink;
    std::vector<bool> ended;  // For each choice.
    int open_choices = 0;
    Clock::time_point submitted;
    double queue_seconds = 0;
  };

  std::unordered_map<RequestId, Recipient> recipients_;
};

}  // namespace waybill
