// Engines in a group of ranks. Each rank has requests and a cache of its own. With
// --enable-expert-parallel it holds only some experts, and steps whenever any rank does.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace waybill {

class Group;

// As MakeEngine(), on every rank at once; options or models that differ are refused. Rows travel by
// `transport`, which must outlive the engine, or else by NCCL or UCX. Destroying the engine stops
// the group, and with shared experts waits until every rank's is being destroyed.
std::unique_ptr<Engine> MakeRankEngine(const EngineOptions& options,
                                       const std::shared_ptr<Group>& group,
                                       Transport* transport = nullptr);

// On rank 0: one engine for the whole group, which gives each request to a rank.
std::unique_ptr<Engine> MakeFront(std::unique_ptr<Engine> own, std::shared_ptr<Group> group);

// On every other rank: works for that front until it is destroyed or the group fails.
void ServeFront(Engine& own, Group& group);

}  // namespace waybill
