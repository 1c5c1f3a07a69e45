// The vision tower, which turns an image into one row of the decoder's input for each cell.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "device/weights.h"
#include "image/image.h"

namespace waybill {

struct Linear;

struct VisionShape {
  int width = 0;  // 0 in a text model.
  int heads = 0;
  int mlp_width = 0;
  float norm_epsilon = 0;
  // One for each quarter of a head, whose pairs are (i, i + head_dim / 2). The first half of the
  // pairs turn by the patch's row times these, and the second by its column.
  std::vector<float> frequencies;
  ImageTokens tokens;
  PixelRange pixels;

  explicit operator bool() const { return width > 0; }
  int head_dim() const { return width / heads; }
  int cell_width() const { return kCellPatches * width; }
};

struct LayerNorm {
  Vector weights, bias;
};

enum class Activation : uint8_t {
  kQuickGelu,  // x * sigmoid(1.702 x)
  kGelu,       // The exact one, of erf.
};

// What a linear layer's output does to the tower's residual.
enum class ToResidual : uint8_t { kReplaces, kAdds };

// How normalized rows become the next linear layer's input.
enum class NextRows : uint8_t {
  kSame,
  kCells,  // A cell's four rows become one, and all later rows are cells.
  kTwice,  // Each row is followed by its copy: an image stands for two equal frames.
};

// They act on one image, whose patches are the first input. Multiply() turns the input into the
// output, and each of the others makes the next input from that. Both are bf16, and so are the
// weights. The residual is fp32.
class TowerOperations {
 public:
  virtual ~TowerOperations() = default;

  virtual void Multiply(const Linear& linear) = 0;
  virtual void Normalize(ToResidual effect, const LayerNorm& norm, NextRows next) = 0;
  virtual void Activate(Activation activation) = 0;
  // The output is q, k and v. Every patch attends to all.
  virtual void Attend() = 0;
  // The image's features are the decoder's RMS norm of the output, in fp32.
  virtual void Finish(const Vector& norm) = 0;
};

using TowerPass = std::function<void(TowerOperations&)>;

}  // namespace waybill
