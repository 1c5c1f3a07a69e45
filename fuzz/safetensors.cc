// Parts: a header; the tensors' bytes; an index, for which the file is the shard `shard`. The
// header's length is put before it, unless the input is one part: that is a whole file.
#include "checkpoint/safetensors.h"

#include "base/errors.h"
#include "base/wire.h"
#include "harness.h"

namespace waybill::fuzz {
namespace {

void ReadAll(const StoredTensor& tensor) {
  const uint64_t size = tensor.file->size();
  Require(tensor.offset <= size && tensor.bytes() <= size - tensor.offset,
          "a tensor lies within its file");
  if (tensor.dtype()) tensor.ReadFloats();
  if (tensor.shape.size() != 2 || tensor.elements() == 0) return;
  std::vector<std::byte> values(tensor.bytes());
  const size_t columns = tensor.shape[1];
  tensor.ReadRows({.all = columns, .count = columns, .transposed = true}, values.data());
}

}  // namespace

void Run(std::string_view input) {
  const auto [header, data, index] = Parts<3>(input);
  std::string file = header == input ? "" : wire::Encode<uint64_t>(header.size());
  file.append(header).append(data);
  PutFile("model.safetensors", index.empty() ? file : "");
  PutFile("shard", index.empty() ? "" : file);
  PutFile(kIndexFile, index);
  StoredTensors tensors;
  Accepts<FileError>([&] { tensors = OpenCheckpoint(Folder()); });
  for (const auto& [name, tensor] : tensors) ReadAll(tensor);
}

}  // namespace waybill::fuzz
