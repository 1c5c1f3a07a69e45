#include "server/generation/job.h"

#include <fmt/format.h>

#include <utility>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr size_t kMaxJobChoices = 65536;
constexpr size_t kMaxSettingsBytes = size_t{256} << 20;
// Choices share their prompt's rows in memory, but each has its own copy in the reply.
constexpr size_t kMaxPromptTraceRows = size_t{1} << 21;

size_t SettingsBytes(const JobItem& item) {
  const Request& request = item.request;
  size_t bytes = request.sampling.logit_bias.size() * sizeof(TokenBias);
  bytes += (request.stop.token_ids.size() + request.logprobs.probes.size()) * sizeof(TokenId);
  for (const std::string& stop : request.stop.strings) bytes += stop.size();
  return bytes + item.rollout.id.size();
}

}  // namespace

void Batch::Add(JobItem item) {
  const Request& request = item.request;
  choices_ += request.n;
  if (choices_ > kMaxJobChoices) {
    throw RequestError("n", fmt::format("n is {} for each prompt, but a request may have at most "
                                        "{} choices; split the batch",
                                        request.n, kMaxJobChoices));
  }
  settings_bytes_ += SettingsBytes(item);
  if (settings_bytes_ > kMaxSettingsBytes) {
    throw RequestError("", fmt::format("stop, logit_bias and the like take over {} bytes for all "
                                       "the prompts together; split the batch",
                                       kMaxSettingsBytes));
  }
  if (request.trace) prompt_trace_rows_ += (request.prompt.size() - item.trace_start) * request.n;
  if (prompt_trace_rows_ > kMaxPromptTraceRows) {
    throw RequestError("n", fmt::format("the reply would hold the routed experts of over {} prompt "
                                        "tokens; lower n, or split the batch",
                                        kMaxPromptTraceRows));
  }
  items_.push_back(std::move(item));
}

}  // namespace waybill
