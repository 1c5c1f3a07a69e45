#include "server/sglang/meta_info.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/reply_fields.h"

namespace waybill {
namespace {

void WriteEnding(JsonWriter& json, const ChoiceResult& choice) {
  json.Key("finish_reason");
  if (!choice.finish) {
    json.Null();
    return;
  }
  const Finish& finish = *choice.finish;
  json.BeginObject().Key("type");
  if (finish.reason == FinishReason::kLength) {
    json.String("length").Key("length").Int(std::ssize(choice.tokens));
  } else if (finish.reason == FinishReason::kStopToken) {
    json.String("stop").Key("matched").Int(finish.stop_token);
  } else if (finish.reason == FinishReason::kStopString) {
    json.String("stop").Key("matched").String(finish.stop_string);
  } else {
    // AReaL tells the two apart by these words.
    json.String("abort").Key("message");
    json.String(choice.tokens.empty() ? "Abort before prefill" : "Aborted");
  }
  json.EndObject();
}

// The prompt's or the output's scores. A prompt's start with a token that has none.
struct Scores {
  std::string_view side;
  TokenId unscored = kNoToken;
  std::span<const ScoredToken> scored;
};

Scores InputScores(const PromptResult& prompt) {
  const std::optional<int> start = prompt.item.request.logprobs.prompt_start;
  if (!start) return {.side = "input"};
  const size_t first = std::max(*start, 1);
  const bool prompt_has_run = first + prompt.scores.size() == prompt.tokens().size();
  return {"input", prompt_has_run ? prompt.tokens()[first - 1] : kNoToken, prompt.scores};
}

class TripleWriter {
 public:
  // Texts are null without a vocabulary.
  TripleWriter(JsonWriter& json, const Vocabulary* vocabulary)
      : json_(json), vocabulary_(vocabulary) {}

  void WriteAll(const Scores& scores, const LogprobOptions& options) {
    Begin(scores, "_token_logprobs");
    if (scores.unscored != kNoToken) WriteToken(json_.BeginList().Null(), scores.unscored);
    for (const ScoredToken& scored : scores.scored) WriteTriple(scored.token, scored.logprob);
    json_.EndList();
    if (options.top > 0) {
      WriteLists(scores, "_top_logprobs", [&](const ScoredToken& scored) {
        for (const TokenLogprob& top : scored.tops) WriteTriple(top.token, top.logprob);
      });
    }
    if (!options.probes.empty()) {
      WriteLists(scores, "_token_ids_logprobs", [&](const ScoredToken& scored) {
        for (size_t i = 0; i < scored.probes.size(); ++i) {
          WriteTriple(options.probes[i], scored.probes[i]);
        }
      });
    }
  }

 private:
  void Begin(const Scores& scores, std::string_view suffix) {
    json_.Key(std::string(scores.side).append(suffix)).BeginList();
  }

  void WriteLists(const Scores& scores, std::string_view suffix, const auto& write_triples) {
    Begin(scores, suffix);
    if (scores.unscored != kNoToken) json_.Null();
    for (const ScoredToken& scored : scores.scored) {
      json_.BeginList();
      write_triples(scored);
      json_.EndList();
    }
    json_.EndList();
  }

  void WriteTriple(TokenId token, float logprob) {
    WriteToken(json_.BeginList().Number(Floored(logprob)), token);
  }

  // Ends a triple.
  void WriteToken(JsonWriter& json, TokenId token) const {
    json.Int(token);
    vocabulary_ ? json.String(vocabulary_->Bytes(token)) : json.Null();
    json.EndList();
  }

  JsonWriter& json_;
  const Vocabulary* vocabulary_;
};

std::string EncodeInt32(const std::vector<int32_t>& values) {
  return QuotedBase64(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int32_t)});
}

void WriteKeptSets(JsonWriter& json, std::span<const ScoredToken> tokens) {
  std::vector<int32_t> ids;
  std::vector<int32_t> offsets = {0};
  for (const ScoredToken& scored : tokens) {
    const std::span<const TokenId> kept = KeptSet(scored);
    ids.insert(ids.end(), kept.begin(), kept.end());
    offsets.push_back(static_cast<int32_t>(ids.size()));
  }
  json.Key("top_p_token_ids").Raw(EncodeInt32(ids));
  json.Key("top_p_token_offsets").Raw(EncodeInt32(offsets));
}

}  // namespace

void WriteMetaInfo(JsonWriter& json, const Results& results, int index, const ServedModel& model,
                   bool token_texts) {
  const ChoiceResult& choice = results.choices[index];
  const PromptResult& prompt = results.PromptOf(index);
  const Request& request = prompt.item.request;
  json.Key("meta_info").BeginObject().Key("id").String(prompt.item.id);
  WriteEnding(json, choice);
  json.Key("prompt_tokens").Int(std::ssize(prompt.tokens()));
  json.Key("completion_tokens").Int(std::ssize(choice.tokens));
  json.Key("cached_tokens").Int(prompt.cached_tokens);
  json.Key("weight_version").String(choice.weight_version);
  WriteWeightVersions(json, choice);
  if (model.info().options.speculation.drafts > 0) {
    json.Key("spec_verify_ct").Int(choice.drafts.steps);
    json.Key("spec_draft_token_num").Int(choice.drafts.proposed);
    json.Key("spec_accept_token_num").Int(choice.drafts.accepted);
  }
  if (prompt.item.logprobs) {
    TripleWriter triples(json, token_texts ? &model.vocabulary() : nullptr);
    triples.WriteAll(InputScores(prompt), request.logprobs);
    triples.WriteAll({.side = "output", .scored = choice.tokens}, request.logprobs);
  }
  if (request.logprobs.kept_sets && CutsTokens(request, model)) WriteKeptSets(json, choice.tokens);
  if (choice.finish && choice.trace) {
    WriteTrace(json, results, index, model, TraceEncoding::kSglang);
    json.Key("routed_experts_start_len").Int(prompt.item.trace_start);
  }
  json.EndObject();
}

}  // namespace waybill
