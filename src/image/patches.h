// What the vision tower reads. All is constexpr, which lets CUDA kernels call it too.
#pragma once

#include "base/arithmetic.h"
#include "image/image.h"

namespace waybill {

constexpr int kPatchValues = kChannels * kPatchSide * kPatchSide;

// Patches are numbered cell by cell. Cells, and a cell's four patches, are in row-major order.
struct PatchPlace {
  constexpr PatchPlace(int patch, int cell_columns)
      : row(patch / kCellPatches / cell_columns * 2 + patch / 2 % 2),
        column(patch / kCellPatches % cell_columns * 2 + patch % 2) {}

  int row;
  int column;
};

// A patch's values are ordered by channel, y and x, and standardized as CLIP's are.
constexpr float PatchValue(const uint8_t* rgb, int cell_columns, int patch, int index) {
  constexpr float kMeans[] = {0.48145466f, 0.4578275f, 0.40821073f};
  constexpr float kDeviations[] = {0.26862954f, 0.26130258f, 0.27577711f};
  const PatchPlace place(patch, cell_columns);
  const int channel = index / (kPatchSide * kPatchSide);
  const int y = place.row * kPatchSide + index / kPatchSide % kPatchSide;
  const int x = place.column * kPatchSide + index % kPatchSide;
  const float value = rgb[(Product(y, cell_columns, kCellSide) + x) * kChannels + channel];
  return (value / 255 - kMeans[channel]) / kDeviations[channel];
}

}  // namespace waybill
