#include "server/images.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "image/decode.h"
#include "image/placeholders.h"
#include "image/resize.h"
#include "server/request_fields.h"

namespace waybill {
namespace {

constexpr size_t kMaxParts = 65536;

// What ERNIE's published template writes between the markers. It is no token.
constexpr std::string_view kImageMark = "<|image@placeholder|>";

Image ReadImage(const JsonField& url, const VisionShape& vision) {
  if (!vision) url.Refuse("this model takes no images; leave them out");
  if (!url.IsString()) url.Refuse("must be a string such as data:image/png;base64,...");
  try {
    return FitToCells(DecodeImage(ReadInlineFile(*url.String())), vision.pixels);
  } catch (const ImageError& error) {
    url.Refuse(error.what());
  }
}

}  // namespace

std::vector<Image> ReadImages(std::span<const JsonField> urls, const ServedModel& model) {
  std::vector<Image> images;
  const int context = model.info().max_model_len;
  int cells = 0;
  for (const JsonField& url : urls) {
    cells += images.emplace_back(ReadImage(url, model.info().shape.vision)).cells();
    if (cells <= context) continue;
    url.Refuse(
        fmt::format("with it the images take {} tokens, and the context length is {}; send "
                    "fewer or smaller ones, or raise --max-model-len",
                    cells, context));
  }
  return images;
}

std::vector<Image> ReadChatImages(const JsonField& messages, const ServedModel& model) {
  std::vector<JsonField> urls;
  for (const JsonField& message : messages.Items(kMaxParts)) {
    const JsonField content = JsonObject(message)["content"];
    if (!content.IsList()) continue;
    for (const JsonField& item : content.Items(kMaxParts)) {
      JsonObject part(item);
      if (part["type"].String() != "image_url") continue;
      const JsonField source = part["image_url"];
      urls.push_back(source.IsString() ? source : JsonObject(source)["url"]);
    }
  }
  return ReadImages(urls, model);
}

Json PartsForTemplate(const JsonField& content) {
  Json parts = Json::array();
  for (const JsonField& item : content.Items(kMaxParts)) {
    JsonObject part(item);
    const JsonField type = part["type"];
    if (type.String() == "image_url") {
      parts.push_back({{"type", "image_url"}, {"image_url", {{"url", ""}}}});
    } else if (type.String() == "text") {
      if (!part["text"].IsString()) part["text"].Refuse("must be a string");
      parts.push_back(item.json());
    } else {
      type.Refuse(R"(only "text" and "image_url" are supported; send a video's frames as images)");
    }
  }
  return parts;
}

std::vector<TokenId> EncodeAroundImages(const std::string& field, std::string_view text,
                                        bool add_special_tokens, const ServedModel& model) {
  const VisionShape& vision = model.info().shape.vision;
  std::vector<TokenId> tokens;
  for (bool first = true;; first = false) {
    const size_t mark = vision ? text.find(kImageMark) : text.npos;
    const std::vector piece =
        model.Encode(field, text.substr(0, mark), add_special_tokens && first);
    tokens.insert(tokens.end(), piece.begin(), piece.end());
    if (mark == text.npos) return tokens;
    if (std::ssize(tokens) > model.info().max_model_len) {
      throw RequestError(field, fmt::format("{} has more tokens than the context length, {}; "
                                            "shorten it, or raise --max-model-len",
                                            field, model.info().max_model_len));
    }
    tokens.push_back(vision.tokens.placeholder);
    text.remove_prefix(mark + kImageMark.size());
  }
}

void SetPromptWithImages(std::vector<TokenId> prompt, const JsonField& source,
                         const JsonField& trace_start, const ServedModel& model, JobItem& item) {
  if (const VisionShape& vision = model.info().shape.vision) {
    prompt = ExpandPlaceholders(prompt, item.request.images, vision.tokens, source.name());
  }
  SetPrompt(std::move(prompt), source, trace_start, model, item);
}

}  // namespace waybill
