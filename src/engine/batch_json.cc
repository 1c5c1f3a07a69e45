#include "engine/batch_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"

namespace waybill {
namespace {

using nlohmann::json;

constexpr size_t kMaxBuffers = 1 << 16;
constexpr size_t kMaxTensors = 1 << 18;

const json& ListAt(const json& batch, const char* key, size_t most) {
  const auto list = batch.find(key);
  if (list != batch.end() && list->is_array() && list->size() <= most) return *list;
  throw RequestError(key, fmt::format("{} must be a list of at most {} items", key, most));
}

const std::string* TextAt(const json& object, const char* key) {
  const auto text = object.find(key);
  return text == object.end() ? nullptr : text->get_ptr<const std::string*>();
}

// Stops at the first byte that does not belong. The device refuses a handle of the wrong size.
std::string FromBase64(const std::string& text) {
  std::string bytes(text.size() + 3, '\0');
  bytes.resize(boost::beast::detail::base64::decode(bytes.data(), text.data(), text.size()).first);
  return bytes;
}

TensorBuffer ReadBuffer(const json& buffer, size_t index, std::optional<std::string>& payload) {
  using Kind = TensorBuffer::Kind;
  if (const auto* name = TextAt(buffer, "shared_memory")) return {Kind::kSharedMemory, *name};
  if (const auto* handle = TextAt(buffer, "cuda_ipc")) return {Kind::kCudaIpc, FromBase64(*handle)};
  if (payload && buffer.contains("payload")) return {Kind::kInline, *std::exchange(payload, {})};
  throw RequestError(
      "buffers",
      fmt::format(R"(buffers[{}] must be {{"shared_memory": NAME}} or {{"cuda_ipc": BASE64}})",
                  index));
}

DType ReadDType(const std::string& tensor, std::string_view dtype) {
  constexpr std::string_view kModule = "torch.";
  if (dtype.starts_with(kModule)) dtype.remove_prefix(kModule.size());
  if (dtype == "bfloat16") return DType::kBf16;
  if (dtype == "float16") return DType::kF16;
  if (dtype == "float32") return DType::kF32;
  throw RequestError("tensors",
                     fmt::format("{:.200?} has the dtype {:.40?}; send bfloat16, float16 "
                                 "or float32, which the server quantizes",
                                 tensor, dtype));
}

bool IsCount(const json& value) { return value.is_number_unsigned(); }

BatchTensor ReadTensor(const json& tensor, size_t index) {
  const std::string* name = TextAt(tensor, "name");
  const std::string* dtype = TextAt(tensor, "dtype");
  const auto shape = tensor.find("shape");
  const auto is_count_or_absent = [&](const char* key) {
    return !tensor.contains(key) || IsCount(tensor[key]);
  };
  if (!name || !dtype || shape == tensor.end() || !shape->is_array() ||
      !std::all_of(shape->begin(), shape->end(), IsCount) || !is_count_or_absent("buffer") ||
      !is_count_or_absent("offset")) {
    throw RequestError("tensors", fmt::format("tensors[{}] needs a name, a dtype, a shape of whole "
                                              "numbers, and may have a whole buffer and offset",
                                              index));
  }
  return {*name, ReadDType(*name, *dtype), shape->get<std::vector<int64_t>>(),
          tensor.value<uint64_t>("buffer", 0), tensor.value<uint64_t>("offset", 0)};
}

}  // namespace

TensorBatch ReadTensorBatch(std::string_view text, std::optional<std::string> payload) {
  const json fields = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!fields.is_object()) throw RequestError("", "the body must be a JSON object");
  TensorBatch batch;
  for (const auto& buffer : ListAt(fields, "buffers", kMaxBuffers)) {
    batch.buffers.push_back(ReadBuffer(buffer, batch.buffers.size(), payload));
  }
  for (const auto& tensor : ListAt(fields, "tensors", kMaxTensors)) {
    batch.tensors.push_back(ReadTensor(tensor, batch.tensors.size()));
  }
  return batch;
}

}  // namespace waybill
