#include "server/openai/logprobs.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "server/reply_fields.h"
#include "text/utf8.h"

namespace waybill {
namespace {

std::span<const TokenLogprob> Tops(const ScoredToken& scored, int count) {
  return std::span(scored.tops).first(std::min<size_t>(count, scored.tops.size()));
}

int64_t CountCharacters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

struct Position {
  TokenId token;
  const ScoredToken* score;  // Null for a prompt's first token, and for a prompt that never ran.
};

std::vector<Position> PositionsOf(const PromptResult& prompt) {
  std::vector<Position> positions;
  positions.reserve(prompt.tokens().size());
  const size_t unscored = prompt.tokens().size() - prompt.scores.size();
  for (size_t i = 0; i < prompt.tokens().size(); ++i) {
    positions.push_back(
        {prompt.tokens()[i], i < unscored ? nullptr : &prompt.scores[i - unscored]});
  }
  return positions;
}

}  // namespace

void LogprobWriter::WriteChat(JsonWriter& json, std::span<const ScoredToken> tokens) const {
  json.BeginObject().Key("content").BeginList();
  for (const ScoredToken& scored : tokens) {
    WriteChatFields(json.BeginObject(), {scored.token, scored.logprob});
    json.Key("top_logprobs").BeginList();
    for (const TokenLogprob& top : scored.tops) {
      WriteChatFields(json.BeginObject(), top);
      json.EndObject();
    }
    json.EndList().EndObject();
  }
  json.EndList().EndObject();
}

void LogprobWriter::WriteCompletion(JsonWriter& json, const PromptResult* echoed,
                                    std::span<const ScoredToken> tokens, int top,
                                    int64_t& offset) const {
  std::vector<Position> positions = echoed ? PositionsOf(*echoed) : std::vector<Position>();
  for (const ScoredToken& scored : tokens) positions.push_back({scored.token, &scored});
  json.BeginObject().Key("tokens").BeginList();
  for (const Position& position : positions) json.String(Name(position.token));
  json.EndList().Key("token_logprobs").BeginList();
  for (const Position& position : positions) {
    position.score ? json.Number(Floored(position.score->logprob)) : json.Null();
  }
  json.EndList().Key("top_logprobs").BeginList();
  for (const Position& position : positions) {
    if (position.score) {
      WriteTopsByName(json, *position.score, top);
    } else {
      json.Null();
    }
  }
  json.EndList().Key("text_offset").BeginList();
  for (const Position& position : positions) {
    json.Int(offset);
    offset += CountCharacters(Name(position.token));
  }
  json.EndList().EndObject();
}

void LogprobWriter::WritePrompt(JsonWriter& json, const PromptResult& prompt, int top) const {
  json.BeginList();
  for (const auto& [token, score] : PositionsOf(prompt)) {
    if (!score) {
      json.Null();
      continue;
    }
    WriteRanked(json.BeginObject(), {token, score->logprob}, score->rank);
    for (int rank = 1; const TokenLogprob& entry : Tops(*score, top)) {
      if (entry.token != token) WriteRanked(json, entry, rank);
      ++rank;
    }
    json.EndObject();
  }
  json.EndList();
}

std::string LogprobWriter::Name(TokenId token) const {
  return as_ids_ ? "token_id:" + std::to_string(token) : RepairUtf8(vocabulary_.Bytes(token));
}

void LogprobWriter::WriteChatFields(JsonWriter& json, TokenLogprob entry) const {
  json.Key("token").String(Name(entry.token)).Key("logprob").Number(Floored(entry.logprob));
  if (as_ids_) json.Key("token_id").Int(entry.token);
  json.Key("bytes").BeginList();
  for (const char byte : vocabulary_.Bytes(entry.token)) json.Int(static_cast<uint8_t>(byte));
  json.EndList();
}

// Holds the token itself too. Where tokens read alike, it or else the likeliest has the name.
void LogprobWriter::WriteTopsByName(JsonWriter& json, const ScoredToken& scored, int top) const {
  std::unordered_set<std::string> names;
  const auto write = [&](TokenLogprob entry) {
    const auto [name, is_new] = names.insert(Name(entry.token));
    if (is_new) json.Key(*name).Number(Floored(entry.logprob));
  };
  json.BeginObject();
  write({scored.token, scored.logprob});
  for (const TokenLogprob& entry : Tops(scored, top)) write(entry);
  json.EndObject();
}

void LogprobWriter::WriteRanked(JsonWriter& json, TokenLogprob entry, int rank) const {
  json.Key(std::to_string(entry.token)).BeginObject();
  json.Key("logprob").Number(Floored(entry.logprob)).Key("rank").Int(rank);
  json.Key("decoded_token").String(Name(entry.token)).EndObject();
}

}  // namespace waybill
