#include <vector>

#include "cuda/check.h"
#include "cuda/exchange/wire.h"

namespace waybill::cuda {
namespace {

class HostWire final : public Wire {
 public:
  explicit HostWire(Transport& transport) : transport_(transport) {}

  bool recordable() const override { return false; }

  void Hop(std::span<const Transfer> transfers, cudaStream_t stream) override {
    size_t bytes = 0;
    for (const Transfer& each : transfers) bytes += each.send.size() + each.receive.size();
    if (bytes > memory_.size()) memory_.resize(bytes);
    on_host_.clear();
    std::byte* next = memory_.data();
    for (const Transfer& each : transfers) {
      Check(cudaMemcpyAsync(next, each.send.data(), each.send.size(), cudaMemcpyDefault, stream));
      on_host_.push_back(
          {each.peer, {next, each.send.size()}, {next + each.send.size(), each.receive.size()}});
      next += each.send.size() + each.receive.size();
    }
    Synchronize(stream);
    transport_.Hop(on_host_);
    for (size_t i = 0; i < transfers.size(); ++i) {
      Check(cudaMemcpyAsync(transfers[i].receive.data(), on_host_[i].receive.data(),
                            on_host_[i].receive.size(), cudaMemcpyDefault, stream));
    }
    Synchronize(stream);
  }

  void Synchronize(cudaStream_t stream) override { Check(cudaStreamSynchronize(stream)); }
  void Stop() override { transport_.Stop(); }

 private:
  Transport& transport_;
  std::vector<std::byte> memory_;
  std::vector<Transfer> on_host_;
};

}  // namespace

std::unique_ptr<Wire> MakeHostWire(Transport& transport) {
  return std::make_unique<HostWire>(transport);
}

}  // namespace waybill::cuda
