// The back-end interface. The decoder is written once against it; each back end owns its layouts,
// its fusion and what it runs side by side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/errors.h"
#include "device/blocks.h"
#include "device/step.h"
#include "device/weights.h"
#include "quant/reference.h"

namespace waybill {

enum class ArenaTag : uint8_t { kWeights, kCache, kScratch };

// Zeroed memory of the device, at addresses that are reserved for the arena's life. What backs them
// can therefore change under a captured graph. Must not outlive its device.
class Arena {
 public:
  virtual ~Arena() = default;
  virtual std::byte* data() const = 0;  // Aligned to kWeightAlignment.
  virtual size_t size() const = 0;

  // Frees the memory and keeps the addresses. With `keep`, the contents wait in host memory.
  virtual void Release(bool keep) = 0;
  // Brings back what was kept, or else zeros. Throws ConfigError if memory is short, and may then
  // be tried again. Both do nothing the second time.
  virtual void Restore() = 0;
};

// The half-layers. They act on the current step's rows, and none allocates or synchronises. The
// state between them (the residual, routes, experts' outputs, logits) is the back end's own, and
// one may leave work for the next to finish.
class Operations {
 public:
  virtual ~Operations() = default;

  // Starts every pass: residual = embedding_scale * table[token], or an image's features. The table
  // is bf16.
  virtual void Embed(const Matrix& table) = 0;
  virtual void Attend(const AttentionBlock& block) = 0;
  virtual void FeedForward(const DenseBlock& block) = 0;

  // These three are called in turn with one block. Route chooses and records each row's experts,
  // RunExperts runs them and the shared ones, and Combine adds their sum to the residual.
  virtual void Route(const MoeBlock& block) = 0;
  virtual void RunExperts(const MoeBlock& block) = 0;
  virtual void Combine(const MoeBlock& block) = 0;

  // Logits for each of the step's draws, then the draws. After JoinProposals(), for its drafts.
  virtual void Head(const HeadBlock& block) = 0;
  virtual void Sample() = 0;

  // With a draft layer the pass goes on. JoinSuccessors() gives each of the step's rows the draft's
  // input, one position further on, and WriteCache() stores only the K and V of an attention block.
  virtual void JoinSuccessors(const JoinBlock& block) = 0;
  virtual void WriteCache(const AttentionBlock& block) = 0;

  // Then, for each draft: JoinProposals(), the draft layer, Head() and Sample(), on one row for
  // each proposal. For draft 0 that is the joined row of its last accepted position, and `block` is
  // unused. Later ones join the draft before with its residual, one position further on.
  virtual int drafts() const = 0;
  virtual void JoinProposals(const JoinBlock& block, int draft) = 0;
};

// Its calls depend on drafts() alone, so a back end may record it once and replay it.
using Pass = std::function<void(Operations&)>;

struct MemoryInfo {
  size_t total = 0;
  size_t free = 0;
};

// Runs steps of one decoder, in scratch memory of its own. Must not outlive its device.
class Executor {
 public:
  virtual ~Executor() = default;

  // With an exchange, all ranks call this together, before Bind().
  virtual void Connect(const Link& link) = 0;
  // Makes a step that waits for another rank throw, now or later. May be called from any thread.
  virtual void Disconnect() = 0;

  // `cache` holds whole pages of Device::PageBytes(). It and the pass's weights must outlive their
  // use. Graphs are captured here, without running the pass.
  virtual void Bind(const Arena& cache, Pass pass) = 0;
  // For a shape with a vision tower, which runs before each step on that step's images. The last
  // image's features are kept for the next chunk, so call this again when the weights change.
  virtual void BindTower(TowerPass pass) = 0;

  // Blocks until the results are on the host. Requires a row on some rank, and a step within the
  // limits whose tokens and pages exist. A row's bits depend on nothing but the weights and its
  // sequence's tokens. Throws Error if a rank is lost or out of step.
  virtual StepResult Run(const Step& step) = 0;
  // Likewise, and calls `meanwhile`: while the device works, if it is not this thread that does.
  virtual StepResult RunWhile(const Step& step, const std::function<void()>& meanwhile) {
    meanwhile();
    return Run(step);
  }

  // Its scratch memory, as for an arena. Graphs survive.
  virtual void Release() = 0;
  virtual void Restore() = 0;

  // The last step's logits, as [draw][vocabulary], before any edit. For tests and diagnosis.
  virtual std::vector<float> ReadLogits() = 0;
  // Likewise the residual of its rows after the last half-layer, as [row][hidden].
  // Not with a draft layer.
  virtual std::vector<float> ReadResidual() = 0;
  // Likewise the logits of its last drafts, as [proposal][vocabulary].
  virtual std::vector<float> ReadDraftLogits() = 0;
};

// What a back end can tell without its hardware.
class Sizing {
 public:
  virtual ~Sizing() = default;

  // Throws ConfigError, with the remedy, if this back end cannot run the shape or its quantization.
  // All that follows requires one that it can.
  virtual void CheckSupport(const DecoderShape& shape) const = 0;

  // The sizes that a plan of memory needs, known before anything is allocated.
  virtual size_t PackedBytes(const MatrixShape& shape) const = 0;
  virtual size_t PageBytes(const DecoderShape& shape) const = 0;
  virtual size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits) const = 0;
};

// One thread at a time may use a device and all that it made; which thread may change.
class Device : public Sizing {
 public:
  // Such as "NVIDIA H100 80GB HBM3" or "CPU (AVX3, 8 threads)".
  virtual std::string name() const = 0;
  virtual MemoryInfo memory() const = 0;

  // Both throw ConfigError if memory is short.
  virtual std::unique_ptr<Arena> Allocate(ArenaTag tag, size_t bytes) = 0;
  virtual std::unique_ptr<Executor> MakeExecutor(const DecoderShape& shape,
                                                 const StepLimits& limits) = 0;

  // Quantizes and packs one part of matrix `index` from [part's outputs][inputs] values, which may
  // be freed on return. Padding is left as the arena's zeros. False if a value is not finite.
  [[nodiscard]] virtual bool Put(const Matrix& matrix, int index, int part,
                                 const Values& values) = 0;
  // Likewise for `count` elements from `first`.
  [[nodiscard]] virtual bool Put(const Vector& vector, int first, int count,
                                 const Values& values) = 0;

  // The codes and scales that Put() stored, which are the same on every back end. Not for routers.
  virtual reference::Quantized Unpack(const Matrix& matrix, int index, int part) = 0;

  // Both take whole weights of its arenas.
  virtual void Copy(std::span<const std::byte> from, std::byte* to) = 0;
  // The sum of DeriveKey(word, index) over the 64-bit words.
  virtual uint64_t Checksum(std::span<const std::byte> bytes) = 0;

  // A view of another process's allocation on this device, by its CUDA IPC handle. Throws
  // RequestError if it cannot be opened.
  virtual std::unique_ptr<Arena> OpenShared(std::span<const std::byte> handle) = 0;

  // For Link::address. Empty if the device has no network of its own.
  virtual std::string MakeLinkAddress() { return ""; }
};

}  // namespace waybill
