// What ranks settle among themselves while their engines are made. Every rank calls each in turn.
#pragma once

#include <memory>

#include "engine/memory_plan.h"
#include "model/config.h"
#include "parallel/group/group.h"

namespace waybill {

// Sets the shape's exchange, as that rank has it. Needs no other rank.
void PlaceExperts(const EngineOptions& options, bool on_gpu, int rank, DecoderShape& shape);

// Does that, and refuses ranks whose options, back ends or models differ.
void AgreeOnModel(Group& group, const EngineOptions& options, bool on_gpu, ModelConfig& config);

// Cuts the pool and the context to the smallest of any rank, so that a request means the same on
// all. Ranks that share memory have then all measured it before any takes some.
void AgreeOnPlan(Group& group, MemoryPlan& plan);

// By the device's own network if it has one, and else by UCX, which `transport` then owns.
Link OpenLink(Group& group, const ParallelOptions& options, Device& device,
              std::unique_ptr<Transport>& transport);

}  // namespace waybill
