// What a trainer asks of an engine besides rollouts. Every rank applies a command between two
// steps, in one order, and all succeed or fail together. Giving one twice does no harm.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/tensor_batch.h"
#include "scheduler/request.h"

namespace waybill::control {

// Ends every open request with kAbort and its output so far.
struct AbortAll {};

// Answered once no step will run. New requests wait for Resume.
struct Pause {
  enum class Mode : uint8_t {
    kAbort,    // As AbortAll.
    kRetract,  // Choices keep their output, and recompute K and V when they go on.
    kInPlace,  // They keep K and V too.
    kWait,     // Those that have begun run to their ends.
  };

  Mode mode = Mode::kAbort;
};

struct Resume {};

// Empties the prefix cache.
struct Flush {
  bool refuse_if_busy = false;  // That is, with requests open and no pause.
};

struct Memory {
  bool weights = false;  // They wait in host memory.
  bool cache = false;    // With the steps' scratch memory. Choices are retracted.
};

// No step runs while anything is released, and requests wait.
struct Release {
  Memory memory;
};

struct Restore {
  Memory memory;
};

// An update is Begin, any number of Put and Upload, and Commit. After a failure the rest of it is
// refused. Begin drops an update that is still open.
struct Begin {};

struct Put {
  TensorBatch batch;
};

// A safetensors file, in one or more pieces.
struct Upload {
  std::string bytes;
  bool more = false;
};

// Without a version, the last one counts up.
struct Commit {
  std::optional<std::string> version;
};

struct Cancel {};

// A whole update, from a checkpoint's folder.
struct Load {
  std::string folder;
  std::optional<std::string> version;
};

// A call of each rank's Python sidecar, which alone understands the body.
struct SidecarCall {
  std::string call;
  std::string body;
};

// One that brings no tensors, such as to join a trainer's process group. Steps go on meanwhile.
struct Connect {
  SidecarCall sidecar;
};

// One that brings tensors. If no update is open it opens one, which is committed as soon as steps
// may run: at the end of this command, or by the Resume or Restore that follows.
struct Receive {
  SidecarCall sidecar;
  std::optional<std::string> version;
  bool whole = false;  // It is an update by itself, as Load is.
};

// Renames the weights, or those of the open update.
struct SetVersion {
  std::string version;
};

using Command = std::variant<AbortAll, Pause, Resume, Flush, Release, Restore, Begin, Put, Upload,
                             Commit, Cancel, Load, Connect, Receive, SetVersion>;

struct Weights {
  std::string version = kFirstWeightVersion;
  // Of the packed bytes, so it also depends on the quantization, the back end and the placement.
  uint64_t checksum = 0;

  std::string ChecksumText() const;
};

struct Committed {
  Weights weights;
  std::vector<std::string> tensors_not_sent;  // They have kept their values.
};

// Empty unless the command committed an update.
using Outcome = std::optional<Committed>;

struct State {
  bool paused = false;
  Memory released;
  Weights weights;
  // An update failed while it wrote in place. Requests are refused until another mends that.
  bool torn = false;
};

}  // namespace waybill::control
