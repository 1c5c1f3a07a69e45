// Lets test_formats.py see what a back end holds: `weights_driver FOLDER cpu|cuda OUT` loads the
// checkpoint, and writes MODULE.codes and MODULE.scales of each quantized matrix to OUT, as floats.
#include <iostream>

#include "checkpoint/shard_writer.h"
#include "cpu/cpu.h"
#include "cuda/cuda_backend.h"
#include "model/decoder.h"
#include "model/sources.h"

namespace waybill {
namespace {

void Dump(const char* folder, Device& device, const char* out) {
  Decoder decoder(device, ReadModelConfig(folder));
  decoder.Load(folder);
  std::vector<PlannedTensor> planned;
  std::vector<std::vector<float>> values;
  for (const TensorEntry& entry : SingleEntries(decoder.table())) {
    const Slot& slot = decoder.table().slots[entry.first_slot];
    if (SchemeOf(slot).weight == Element::kBf16) continue;
    const auto& [matrix, index, part] = std::get<MatrixPart>(slot.place);
    const auto [groups, codes, scales] = device.Unpack(matrix, index, part);
    const int64_t rows = entry.shape[0];
    planned.push_back({ModuleOf(entry) + ".codes", StoredType::kF32, {rows, groups, kGroupSize}});
    planned.push_back({ModuleOf(entry) + ".scales", StoredType::kF32, {rows, groups, 1}});
    values.insert(values.end(), {codes, scales});
  }
  ShardWriter writer(out, planned, /*shard_bytes=*/1 << 30);
  for (const std::vector<float>& each : values) writer.Write(std::as_bytes(std::span(each)));
}

}  // namespace
}  // namespace waybill

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  try {
    const bool on_gpu = std::string_view(argv[2]) == "cuda";
    const auto device =
        on_gpu ? waybill::cuda::MakeDevice() : waybill::cpu::MakeDevice({.threads = 2});
    waybill::Dump(argv[1], *device, argv[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what();
    return 1;
  }
}
