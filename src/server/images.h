// The images of a request, in any dialect. Every function throws RequestError.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "image/image.h"
#include "server/generation/job.h"
#include "server/json/fields.h"
#include "server/served_model.h"

namespace waybill {

constexpr size_t kMaxImages = 4096;  // Of one prompt.

// Decodes and scales one prompt's images, and stops at the first that the context has no room for.
std::vector<Image> ReadImages(std::span<const JsonField> urls, const ServedModel& model);

// Those of the `image_url` parts of a chat, in order.
std::vector<Image> ReadChatImages(const JsonField& messages, const ServedModel& model);

// A message's list of parts as a vision-language model's template takes it, without the pixels.
Json PartsForTemplate(const JsonField& content);

// As ServedModel::Encode(), but where a template marked an image there is one placeholder.
std::vector<TokenId> EncodeAroundImages(const std::string& field, std::string_view text,
                                        bool add_special_tokens, const ServedModel& model);

// As SetPrompt(), with a placeholder for each cell of the images that the item has.
void SetPromptWithImages(std::vector<TokenId> prompt, const JsonField& source,
                         const JsonField& trace_start, const ServedModel& model, JobItem& item);

}  // namespace waybill
