// An image as a vision-language model takes it: a grid of cells, each of which becomes one token.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/ids.h"

namespace waybill {

constexpr int kChannels = 3;
constexpr int kPatchSide = 14;
constexpr int kCellSide = 2 * kPatchSide;
constexpr int kCellPatches = 4;

struct Bitmap {
  int height = 0;
  int width = 0;
  std::vector<uint8_t> rgb;  // [y][x][channel]
};

// Equal only for the same pixels in the same grid.
struct ImageKey {
  std::array<uint8_t, 32> sha256 = {};
  int32_t rows = 0;
  int32_t columns = 0;

  bool operator==(const ImageKey&) const = default;
};

// Immutable. Copies share the pixels.
class Image {
 public:
  // Throws RequestError unless the bitmap is whole and its sides are multiples of kCellSide.
  explicit Image(Bitmap bitmap);

  const Bitmap& bitmap() const { return *bitmap_; }
  const ImageKey& key() const { return key_; }
  int rows() const { return key_.rows; }
  int columns() const { return key_.columns; }
  int cells() const { return rows() * columns(); }

 private:
  std::shared_ptr<const Bitmap> bitmap_;
  ImageKey key_;
};

// In a prompt, an image is `start`, a placeholder for each cell, and `end`.
struct ImageTokens {
  TokenId placeholder = kNoToken;
  TokenId start = kNoToken;
  TokenId end = kNoToken;
  TokenId video_start = kNoToken;
  TokenId video_end = kNoToken;

  // Whether the token goes to the image experts, wherever it stands.
  constexpr bool Contains(TokenId token) const {
    return token == placeholder || token == start || token == end || token == video_start ||
           token == video_end;
  }
};

// An image is scaled until its area lies between these.
struct PixelRange {
  int least = 4 * kCellSide * kCellSide;
  int most = 6177 * kCellSide * kCellSide;
};

}  // namespace waybill
