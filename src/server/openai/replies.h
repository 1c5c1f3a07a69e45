#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/generation/job.h"
#include "server/served_model.h"
#include "text/reply/parser.h"

namespace waybill {

// What a request asks its reply to hold.
struct ReplyOptions {
  std::optional<int> logprobs;  // Each is a number of most likely tokens.
  std::optional<int> prompt_logprobs;
  bool token_ids = false;
  bool tokens_as_ids = false;
  bool stream_usage = false;
  bool meta_info = false;
  std::optional<TraceEncoding> trace;
  bool echo = false;
  std::vector<std::string> prompt_texts;  // To echo.
};

// `model` must outlive the format.
std::unique_ptr<ReplyFormat> MakeChatFormat(const ServedModel& model, ReplyOptions options,
                                            ReplyParser parser);
std::unique_ptr<ReplyFormat> MakeCompletionFormat(const ServedModel& model, ReplyOptions options);

// The reply to GET /v1/models.
std::string ListModels(const ServedModel& model);

}  // namespace waybill
