// What carries slabs of device memory between ranks.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <string>

#include "device/exchange.h"

namespace waybill::cuda {

class Wire {
 public:
  virtual ~Wire() = default;

  // Whether a hop may be recorded in a graph. All such graphs must be destroyed before the wire.
  virtual bool recordable() const = 0;

  // As Transport::Hop(), in the stream's order, and with every byte of `receive` to arrive.
  virtual void Hop(std::span<const Transfer> transfers, cudaStream_t stream) = 0;

  // Waits for the stream. Throws Error if a peer is lost or Stop() was called.
  virtual void Synchronize(cudaStream_t stream) = 0;

  // May be called from any thread.
  virtual void Stop() = 0;
};

// Goes through host memory, and waits for the stream at every hop.
std::unique_ptr<Wire> MakeHostWire(Transport& transport);

// Both load NCCL, and throw ConfigError if it cannot be had. All ranks make their wires together.
std::string MakeNcclAddress();
std::unique_ptr<Wire> MakeNcclWire(const std::string& address, int rank, int ranks);

}  // namespace waybill::cuda
