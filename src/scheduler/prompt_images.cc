#include "scheduler/prompt_images.h"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace waybill {
namespace {

// An image takes as many RoPE positions as its longer side has cells.
int SkippedPositions(const Image& image) {
  return image.cells() - std::max(image.rows(), image.columns());
}

}  // namespace

PromptImages::PromptImages(std::vector<Image> images, const std::vector<int>& firsts)
    : images_(std::move(images)) {
  int skipped = 0;
  for (size_t i = 0; i < images_.size(); ++i) {
    marks_.push_back({images_[i].key(), firsts[i]});
    times_.push_back(firsts[i] - skipped);
    skipped += SkippedPositions(images_[i]);
  }
}

std::string_view PromptImages::KeysOfPage(int page) const {
  static_assert(std::has_unique_object_representations_v<Mark>);
  const size_t first = CountBefore(page * kPageTokens);
  const size_t end = CountBefore((page + 1) * kPageTokens);
  return {reinterpret_cast<const char*>(marks_.data() + first), (end - first) * sizeof(Mark)};
}

void PromptImages::Describe(int first_position, Slice rows, Step& step) const {
  const int end = first_position + rows.count;
  for (int position = first_position; position < end; ++position) {
    step.positions.push_back(PositionOf(position));
  }
  for (size_t i = std::max<size_t>(CountBefore(first_position), 1) - 1; i < CountBefore(end); ++i) {
    const int from = std::max(first_position, marks_[i].first);
    const int to = std::min(end, marks_[i].first + images_[i].cells());
    if (from >= to) continue;
    step.images.push_back({.image = &images_[i],
                           .first_cell = from - marks_[i].first,
                           .rows = {rows.first + from - first_position, to - from}});
  }
}

size_t PromptImages::CountBefore(int position) const {
  return std::ranges::lower_bound(marks_, position, {}, &Mark::first) - marks_.begin();
}

RopePosition PromptImages::PositionOf(int position) const {
  const size_t begun = CountBefore(position + 1);
  if (begun == 0) return {position, position, position};
  const Image& image = images_[begun - 1];
  const int start = times_[begun - 1];
  const int cell = position - marks_[begun - 1].first;
  if (cell < image.cells()) {
    return {start, start + cell / image.columns(), start + cell % image.columns()};
  }
  const int time = start + cell - SkippedPositions(image);
  return {time, time, time};
}

}  // namespace waybill
