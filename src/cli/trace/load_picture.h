#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace waybill {

struct LayerLoad {
  int layer = 0;
  std::vector<int64_t> tokens;  // That each expert took.
};

// An SVG heat map with a row for each layer and a column for each expert. Requires at least one
// layer, the same experts in each, and `rows` > 0 tokens that each went to `top_k` of them.
std::string LoadPicture(const std::vector<LayerLoad>& layers, int64_t rows, int top_k);

}  // namespace waybill
