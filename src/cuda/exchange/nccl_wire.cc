// NCCL is larger than all of waybill and only several GPUs need it, so it is loaded on demand. The
// few declarations here have been the same since NCCL 2.7.
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "base/errors.h"
#include "cuda/check.h"
#include "cuda/exchange/wire.h"

namespace waybill::cuda {
namespace {

struct UniqueId {
  std::array<char, 128> bytes;
};
using Communicator = void*;
constexpr int kBytes = 1;  // ncclUint8

class Nccl {
 public:
  // Never unloaded, since its threads outlive a communicator.
  Nccl() : library_(dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL)) {
    if (library_ != nullptr) return;
    throw ConfigError(fmt::format(
        "--enable-expert-parallel on GPUs needs NCCL ({}); install it, for example with `pip "
        "install nvidia-nccl-cu13`, and put the folder of libnccl.so.2 in LD_LIBRARY_PATH",
        dlerror()));
  }

  // Returns NCCL's status, or -1 if this version lacks the function.
  template <class... Arguments>
  int Try(const char* name, Arguments... arguments) const {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function != nullptr ? function(arguments...) : -1;
  }

  template <class... Arguments>
  void Call(const char* name, Arguments... arguments) const {
    CheckStatus(name, Try(name, arguments...));
  }

  void CheckStatus(const char* what, int status) const {
    if (status == 0) return;
    auto* describe = reinterpret_cast<const char* (*)(int)>(dlsym(library_, "ncclGetErrorString"));
    throw Error(fmt::format("{} failed: {}; NCCL_DEBUG=WARN tells more", what, describe(status)));
  }

 private:
  void* library_;
};

class NcclWire final : public Wire {
 public:
  NcclWire(const std::string& address, int rank, int ranks) {
    UniqueId id = {};
    if (address.size() != id.bytes.size()) throw Error("rank 0 sent no address for NCCL");
    std::ranges::copy(address, id.bytes.begin());
    nccl_.Call("ncclCommInitRank", &communicator_, ranks, id, rank);
  }

  ~NcclWire() override { nccl_.Try("ncclCommAbort", communicator_); }

  bool recordable() const override { return true; }

  void Hop(std::span<const Transfer> transfers, cudaStream_t stream) override {
    nccl_.Call("ncclGroupStart");
    for (const auto& [peer, send, receive] : transfers) {
      nccl_.Call("ncclSend", send.data(), send.size(), kBytes, peer, communicator_, stream);
      nccl_.Call("ncclRecv", receive.data(), receive.size(), kBytes, peer, communicator_, stream);
    }
    nccl_.Call("ncclGroupEnd");
  }

  // A lost peer leaves the stream blocked, and an abandoned hop ends without an error of CUDA's.
  void Synchronize(cudaStream_t stream) override {
    for (;; std::this_thread::yield()) {
      const cudaError_t state = cudaStreamQuery(stream);
      int status = 0;
      nccl_.Call("ncclCommGetAsyncError", communicator_, &status);
      if (status != 0 || stopped_) {
        nccl_.Try("ncclCommRevoke", communicator_, 0);  // Unlike an abort, waits for no graph.
        nccl_.CheckStatus("a hop between ranks", status);
        throw Error("the group of ranks has stopped");
      }
      if (state != cudaErrorNotReady) return Check(state);
    }
  }

  void Stop() override { stopped_ = true; }

 private:
  Nccl nccl_;
  Communicator communicator_ = nullptr;
  std::atomic<bool> stopped_ = false;
};

}  // namespace

std::string MakeNcclAddress() {
  UniqueId id = {};
  Nccl().Call("ncclGetUniqueId", &id);
  return {id.bytes.begin(), id.bytes.end()};
}

std::unique_ptr<Wire> MakeNcclWire(const std::string& address, int rank, int ranks) {
  return std::make_unique<NcclWire>(address, rank, ranks);
}

}  // namespace waybill::cuda
