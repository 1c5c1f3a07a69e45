#pragma once

#include "image/image.h"

namespace waybill {

// Scales the bitmap to whole cells as ERNIE's processor does, byte for byte as Pillow's bicubic
// filter. Requires an aspect ratio of at most kMaxAspectRatio.
Image FitToCells(Bitmap bitmap, const PixelRange& range);

// The most cells that FitToCells() can give.
int MostCells(const PixelRange& range);

}  // namespace waybill
