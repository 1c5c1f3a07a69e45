// Cuts a step's attention into tasks, on the host.
#pragma once

#include <span>

#include "cuda/attention/attention.h"
#include "device/step.h"

namespace waybill::cuda {

// Segments of split rows that one step can hold. Ranges beyond that are left whole.
constexpr int kMaxPartials = 4096;

int MaxAttentionTasks(const Heads& heads, const StepLimits& limits);

// Writes the tasks, longest first, and each row's first_partial. Returns the number of tasks.
int PlanAttention(std::span<const Range> ranges, const Heads& heads, int warpgroups,
                  int multiprocessors, RowInfo* rows, AttentionTask* tasks);

}  // namespace waybill::cuda
