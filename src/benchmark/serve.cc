#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/errors.h"
#include "base/hash.h"
#include "benchmark/benchmark.h"
#include "benchmark/report.h"
#include "benchmark/streams.h"

namespace waybill {
namespace {

// What has arrived, over all requests. Times are in seconds.
struct Tally {
  int64_t tokens = 0;
  std::vector<double> to_first_token;
  std::vector<double> between_tokens;
};

int TokensIn(std::string_view event) {
  if (event == "[DONE]") return 0;
  try {
    const nlohmann::json json = nlohmann::json::parse(event);
    const nlohmann::json& choice = json.at("choices").at(0);
    if (choice.at("finish_reason") != "abort")
      return static_cast<int>(choice.at("token_ids").size());
  } catch (const nlohmann::json::exception&) {
    throw Error(fmt::format("a stream has an event without token ids: {:.500}", event));
  }
  throw Error("the server aborted a request");
}

// Tokens that come in one event share the time since the event before.
Streams::Listener CountInto(Tally& tally) {
  return [&tally, last = BenchClock::now(), begun = false](std::string_view event) mutable {
    const int tokens = TokensIn(event);
    if (tokens == 0) return;
    const double seconds = SecondsSince(last);
    last = BenchClock::now();
    tally.tokens += tokens;
    if (std::exchange(begun, true)) {
      tally.between_tokens.insert(tally.between_tokens.end(), tokens, seconds / tokens);
    } else {
      tally.to_first_token.push_back(seconds);
    }
  };
}

// The body of one sample's request. `salt` keeps the prompts of earlier runs from being cache hits.
std::string RequestOf(const ServeBenchOptions& options, int64_t sample, uint32_t salt) {
  const uint64_t group_key = DeriveKey(options.seed, sample / options.group_size);
  std::vector<uint32_t> prompt(options.prompt_tokens);
  for (uint32_t i = 0; i < prompt.size(); ++i) {
    prompt[i] = RandomWord(group_key, i) % options.vocabulary;
  }
  std::mt19937_64 random(DeriveKey(group_key, sample));
  const double length =
      options.median_tokens * std::exp(options.spread * std::normal_distribution()(random));
  return fmt::format(
      R"({{"prompt": [{}], "max_tokens": {}, "seed": {}, "cache_salt": "{}", "temperature": 1, )"
      R"("ignore_eos": true, "stream": true, "return_token_ids": true}})",
      fmt::join(prompt, ","), std::lround(std::clamp<double>(length, 1, options.max_tokens)),
      random() >> 1, salt);
}

}  // namespace

void BenchServe(const BenchOptions& options, std::ostream& out) {
  const ServeBenchOptions& load = options.serve;
  const int64_t samples = int64_t{load.groups} * load.group_size;
  const uint32_t salt = std::random_device()();
  Tally tally;
  Streams streams(load.url.substr(0, load.url.find_last_not_of('/') + 1) + "/v1/completions",
                  load.api_key);
  const auto start = BenchClock::now();
  double rate_while_full = NAN;
  for (int64_t sent = 0; sent < samples || streams.open() > 0; streams.Advance()) {
    while (sent < samples && streams.open() < load.concurrency) {
      streams.Post(RequestOf(load, sent++, salt), CountInto(tally));
    }
    if (streams.open() == std::min<int64_t>(load.concurrency, samples)) {
      rate_while_full = tally.tokens / SecondsSince(start);
    }
  }
  const double seconds = SecondsSince(start);

  Report(out, options.json,
         {{"groups", static_cast<double>(load.groups)},
          {"group_size", static_cast<double>(load.group_size)},
          {"concurrency", static_cast<double>(load.concurrency)},
          {"prompt_tokens", static_cast<double>(load.prompt_tokens)}})
      .AddList({{"output_tokens", static_cast<double>(tally.tokens)},
                {"seconds", seconds, 3},
                {"tokens_per_second", tally.tokens / seconds, 1},
                {"tokens_per_second_full", rate_while_full, 1},
                {"first_token_ms_p50", 1e3 * Quantile(tally.to_first_token, 0.5), 3},
                {"first_token_ms_p99", 1e3 * Quantile(tally.to_first_token, 0.99), 3},
                {"between_tokens_ms_p50", 1e3 * Quantile(tally.between_tokens, 0.5), 3},
                {"between_tokens_ms_p99", 1e3 * Quantile(tally.between_tokens, 0.99), 3}});
}

}  // namespace waybill
