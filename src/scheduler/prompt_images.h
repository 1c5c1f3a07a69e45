#pragma once

#include <string_view>
#include <vector>

#include "device/step.h"
#include "image/image.h"

namespace waybill {

// A request's images at their places in its prompt, and what follows from them for every row.
class PromptImages {
 public:
  PromptImages() = default;
  // `firsts` has the position of each image's first cell.
  PromptImages(std::vector<Image> images, const std::vector<int>& firsts);

  // Bytes that identify the images that begin in a page. Its past stands for the earlier ones.
  std::string_view KeysOfPage(int page) const;

  // Adds the RoPE positions and images of a range, which has those `rows` of the step.
  void Describe(int first_position, Slice rows, Step& step) const;

 private:
  struct Mark {
    ImageKey key;
    int32_t first = 0;
  };

  size_t CountBefore(int position) const;
  RopePosition PositionOf(int position) const;

  std::vector<Image> images_;
  std::vector<Mark> marks_;
  std::vector<int> times_;  // The RoPE position at which each begins.
};

}  // namespace waybill
