#include "image/placeholders.h"

#include <fmt/format.h>

#include "base/errors.h"

namespace waybill {
namespace {

struct Run {
  int first = 0;
  int count = 0;
};

std::vector<Run> FindRuns(std::span<const TokenId> prompt, const ImageTokens& tokens) {
  std::vector<Run> runs;
  const int size = static_cast<int>(prompt.size());
  for (int first = 1; first < size; ++first) {
    if (prompt[first - 1] != tokens.start) continue;
    int end = first;
    while (end < size && prompt[end] == tokens.placeholder) ++end;
    if (end > first && end < size && prompt[end] == tokens.end)
      runs.push_back({first, end - first});
  }
  return runs;
}

std::vector<Run> MatchRuns(std::span<const TokenId> prompt, std::span<const Image> images,
                           const ImageTokens& tokens, const std::string& field, bool expanded) {
  std::vector<Run> runs = FindRuns(prompt, tokens);
  if (runs.size() != images.size()) {
    throw RequestError(field, fmt::format("{} has places for {} images, but the request has {}; "
                                          "give each image the tokens {}, {} and {}",
                                          field, runs.size(), images.size(), tokens.start,
                                          tokens.placeholder, tokens.end));
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    if (runs[i].count == images[i].cells() || (runs[i].count == 1 && !expanded)) continue;
    throw RequestError(
        field,
        fmt::format("{} has {} placeholders for image {}, which is {} by {} cells; give it {}",
                    field, runs[i].count, i, images[i].rows(), images[i].columns(),
                    images[i].cells()));
  }
  return runs;
}

}  // namespace

std::vector<TokenId> ExpandPlaceholders(std::span<const TokenId> prompt,
                                        std::span<const Image> images, const ImageTokens& tokens,
                                        const std::string& field) {
  std::vector<TokenId> expanded;
  auto next = prompt.begin();
  auto image = images.begin();
  for (const Run& run : MatchRuns(prompt, images, tokens, field, /*expanded=*/false)) {
    expanded.insert(expanded.end(), next, prompt.begin() + run.first);
    expanded.insert(expanded.end(), (image++)->cells(), tokens.placeholder);
    next = prompt.begin() + run.first + run.count;
  }
  expanded.insert(expanded.end(), next, prompt.end());
  return expanded;
}

std::vector<int> LocateImages(std::span<const TokenId> prompt, std::span<const Image> images,
                              const ImageTokens& tokens) {
  std::vector<int> firsts;
  for (const Run& run : MatchRuns(prompt, images, tokens, "prompt", /*expanded=*/true)) {
    firsts.push_back(run.first);
  }
  return firsts;
}

}  // namespace waybill
