#include "model/weight_update.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "checkpoint/memory_file.h"
#include "model/loader.h"

namespace waybill {
namespace {

// So that a client can name no other program's memory.
constexpr std::string_view kSharedMemoryPrefix = "waybill-";

WeightTable Moved(WeightTable table, const std::byte* from, std::byte* to) {
  const auto move = [=]<class T>(T*& data) {
    if (data) data = reinterpret_cast<T*>(to + (reinterpret_cast<std::byte*>(data) - from));
  };
  for (Slot& slot : table.slots) {
    move(slot.copy.data);
    if (auto* part = std::get_if<MatrixPart>(&slot.place)) move(part->matrix.data);
    if (auto* part = std::get_if<VectorPart>(&slot.place)) move(part->vector.data);
  }
  return table;
}

// A file, or else memory of the device.
struct OpenBuffer {
  std::shared_ptr<const OpenFile> file;
  std::unique_ptr<Arena> shared;

  uint64_t size() const { return file ? file->size() : shared->size(); }
};

OpenBuffer Open(const TensorBuffer& buffer, Device& device) {
  const std::string& text = buffer.text;
  if (buffer.kind == TensorBuffer::Kind::kCudaIpc) {
    return {.shared = device.OpenShared(std::as_bytes(std::span(text)))};
  }
  if (buffer.kind == TensorBuffer::Kind::kInline) {
    MemoryFile file;
    file.Append(text);
    return {.file = file.Open("the message")};
  }
  if (!text.starts_with(kSharedMemoryPrefix) ||
      text.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    throw RequestError("buffers",
                       fmt::format("shared_memory is {:.80?}, but must start with {} and hold no /",
                                   text, kSharedMemoryPrefix));
  }
  return {.file = std::make_shared<const OpenFile>("/dev/shm/" + text)};
}

// Requires a shape that has been checked.
const OpenBuffer& BufferOf(const BatchTensor& tensor, std::span<const OpenBuffer> buffers) {
  if (tensor.buffer >= buffers.size()) {
    throw RequestError("tensors", fmt::format("{} is in buffer {}, but the batch lists {}",
                                              tensor.name, tensor.buffer, buffers.size()));
  }
  const OpenBuffer& buffer = buffers[tensor.buffer];
  const uint64_t bytes = std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                                         SizeOf(tensor.dtype), std::multiplies<uint64_t>());
  if (tensor.offset % SizeOf(tensor.dtype) != 0 || tensor.offset > buffer.size() ||
      bytes > buffer.size() - tensor.offset) {
    throw RequestError("tensors",
                       fmt::format("{} has {} bytes at the offset {}, but must lie within its "
                                   "buffer of {} bytes, aligned to its element",
                                   tensor.name, bytes, tensor.offset, buffer.size()));
  }
  return buffer;
}

}  // namespace

WeightUpdate::WeightUpdate(const Decoder& decoder, Device& device, std::unique_ptr<Arena> staging)
    : decoder_(decoder),
      device_(device),
      staging_(std::move(staging)),
      table_(staging_ ? Moved(decoder.table(), decoder.arena().data(), staging_->data())
                      : decoder.table()),
      filled_(table_.slots.size()) {
  for (const TensorEntry& entry : table_.tensors) entries_[entry.name] = &entry;
  // Tensors that are not sent keep their values.
  if (staging_) device_.Copy({decoder.arena().data(), staging_->size()}, staging_->data());
}

const TensorEntry* WeightUpdate::Find(const std::string& name,
                                      std::span<const int64_t> shape) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    const auto is_prefix = [&](const std::string& prefix) { return name.starts_with(prefix); };
    if (std::ranges::any_of(table_.ignored_prefixes, is_prefix)) return nullptr;
    throw RequestError("tensors", fmt::format("the model has no tensor {:.200?}; use the names of "
                                              "its checkpoint, or of state_dict() in transformers",
                                              name));
  }
  if (!found->second->Takes(shape)) {
    throw RequestError("tensors",
                       fmt::format("{} has the shape {:.80}, but the model's is {}; send it whole",
                                   name, fmt::to_string(shape), found->second->shape));
  }
  return found->second;
}

void WeightUpdate::PutCheckpoint(const std::filesystem::path& folder) {
  UpdateWeights(folder, table_, device_, filled_);
}

void WeightUpdate::Put(StoredTensors tensors) {
  for (const auto& [name, tensor] : tensors) Find(name, tensor.shape);
  UpdateWeights(std::move(tensors), table_, device_, filled_);
}

void WeightUpdate::Put(const TensorBatch& batch) {
  std::vector<OpenBuffer> buffers;
  buffers.reserve(batch.buffers.size());
  for (const TensorBuffer& buffer : batch.buffers) buffers.push_back(Open(buffer, device_));
  StoredTensors stored;
  std::vector<OnDevice> on_device;
  for (const BatchTensor& tensor : batch.tensors) {
    const TensorEntry* entry = Find(tensor.name, tensor.shape);
    if (entry == nullptr) continue;
    const OpenBuffer& buffer = BufferOf(tensor, buffers);
    if (buffer.file) {
      stored[tensor.name] = {StoredTypeOf(tensor.dtype), tensor.shape, buffer.file, tensor.offset};
    } else if (entry->transposed) {
      throw RequestError("tensors", tensor.name +
                                        " is transposed, which CUDA IPC cannot carry; send "
                                        "it as state_dict() in transformers has it");
    } else {
      on_device.push_back({entry, {tensor.dtype, buffer.shared->data() + tensor.offset}});
    }
  }
  UpdateWeights(std::move(stored), table_, device_, filled_);
  for (const OnDevice& tensor : on_device) Pack(tensor);
}

void WeightUpdate::Pack(const OnDevice& tensor) {
  const TensorEntry& entry = *tensor.entry;
  DeviceValues values = tensor.values;
  for (size_t index = entry.first_slot; index < entry.first_slot + entry.slots; ++index) {
    const Slot& slot = table_.slots[index];
    filled_[index] = true;
    if (!slot.Put(device_, values)) {
      throw RequestError("tensors", entry.name + " holds a NaN or an infinity; send finite values");
    }
    values.data =
        static_cast<const std::byte*>(values.data) + slot.elements() * SizeOf(values.dtype);
  }
}

void WeightUpdate::Commit() {
  if (staging_) device_.Copy({staging_->data(), staging_->size()}, decoder_.arena().data());
}

std::vector<std::string> TensorNames(const WeightTable& table, const std::vector<bool>& slots) {
  std::vector<std::string> names;
  size_t slot = 0;
  for (const TensorEntry& entry : table.tensors) {
    bool set = false;
    for (; slot < entry.first_slot + entry.slots; ++slot) set |= slots[slot];
    if (set) names.push_back(entry.name);
  }
  return names;
}

}  // namespace waybill
