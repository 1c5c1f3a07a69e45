// Where a prompt's images stand. A placeholder that is not between the two markers is an ordinary
// token, as one that the model drew is.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "image/image.h"

namespace waybill {

// Gives each image that has a single placeholder one for each cell. Throws RequestError, naming
// `field`, unless each has a run of one or of that many, and there is no other run.
std::vector<TokenId> ExpandPlaceholders(std::span<const TokenId> prompt,
                                        std::span<const Image> images, const ImageTokens& tokens,
                                        const std::string& field);

// The position of each image's first cell. Throws RequestError unless the prompt is expanded.
std::vector<int> LocateImages(std::span<const TokenId> prompt, std::span<const Image> images,
                              const ImageTokens& tokens);

}  // namespace waybill
