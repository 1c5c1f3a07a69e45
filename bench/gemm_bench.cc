// The GPU's GEMM alone, on the shapes of bench/torch_gemms.py. A graph walks several copies of the
// weights, so that they come from memory, and the card rests between replays, or its power limit
// would make each time depend on the one before.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <thread>

#include "cuda/check.h"
#include "cuda/cuda_backend.h"
#include "cuda/gemm/gemm.h"
#include "cuda/memory.h"
#include "device/arena_layout.h"
#include "quant/rounding.h"

namespace waybill::cuda {
namespace {

struct Shape {
  const char* name;
  MatrixRole role;
  int outputs, inputs;
  int experts = 1;
  int top_k = 1;
};

constexpr auto kShapes = std::to_array<Shape>({
    {"ernie-up", MatrixRole::kGated, 3072, 2560, 64, 6},
    {"ernie-down", MatrixRole::kLinear, 2560, 1536, 64, 6},
    {"glm-up", MatrixRole::kGated, 2816, 4096, 128, 8},
    {"glm-down", MatrixRole::kLinear, 4096, 1408, 128, 8},
    {"qkv", MatrixRole::kLinear, 3584, 2560},
    {"o", MatrixRole::kLinear, 2560, 2560},
    {"shared-up", MatrixRole::kGated, 6144, 2560},
    {"shared-down", MatrixRole::kLinear, 2560, 3072},
});

// The rows of each expert, when every token chooses at random.
std::vector<int> RandomCounts(const Shape& shape, int tokens) {
  std::mt19937 random(tokens);
  std::vector<int> counts(shape.experts), experts(shape.experts), chosen(shape.top_k);
  std::iota(experts.begin(), experts.end(), 0);
  for (int token = 0; token < tokens; ++token) {
    std::ranges::sample(experts, chosen.begin(), shape.top_k, random);
    for (const int expert : chosen) ++counts[expert];
  }
  return counts;
}

// Repeats the values until they fill `bytes`.
template <class T>
void Fill(const std::vector<T>& values, void* to, size_t bytes) {
  auto* start = static_cast<std::byte*>(to);
  size_t done = std::min(bytes, values.size() * sizeof(T));
  Check(cudaMemcpy(to, values.data(), done, cudaMemcpyDefault));
  for (; done < bytes; done *= 2) {
    Check(cudaMemcpy(start + done, to, std::min(done, bytes - done), cudaMemcpyDefault));
  }
}

// Zeros would draw less power, and so run faster.
void FillInput(const RowBuffer& input, size_t bytes) {
  const RandomValues random = {.key = 1, .deviation = 100};
  std::vector<uint8_t> codes(100'000);
  std::vector<Bf16> values(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    codes[i] = ToE4m3(random.At(i));
    values[i] = ToBf16(random.At(i) / random.deviation);
  }
  if (input.scheme.activation == Element::kBf16) return Fill(values, input.values, bytes);
  Fill(codes, input.values, bytes);
  Fill(std::vector{1 / random.deviation}, input.scales,
       Product(input.capacity, input.groups, sizeof(float)));
}

void Time(benchmark::State& state, const Shape& shape, const Quantization& quantization) {
  if (const std::string obstacle = Probe().obstacle; !obstacle.empty()) {
    return state.SkipWithMessage(obstacle);
  }
  const auto device = MakeDevice();
  const auto tokens = static_cast<int>(state.range(0));
  const int copies = shape.experts > 1 ? 8 : 32;
  const int parts = shape.role == MatrixRole::kGated ? 2 : 1;
  const MatrixShape matrix = {shape.role,
                              shape.experts,
                              {shape.outputs / parts, shape.outputs / parts * (parts - 1)},
                              shape.inputs,
                              shape.experts > 1 ? quantization.experts : quantization.dense};
  const int capacity = RoundUp(tokens * shape.top_k, kRowAlignment) + shape.experts * kRowAlignment;
  const size_t weight_bytes = device->PackedBytes(matrix);
  const size_t input_bytes = Product(capacity, PackedSlabs(matrix), kSlabBytes);

  Gemm gemm;
  int* counts = nullptr;
  const auto lay_out = [&](ArenaLayout layout) {
    counts = layout.Take<int>(shape.experts);
    gemm = {
        .weights = {matrix, layout.TakeBytes(copies * weight_bytes)},
        .input = {layout.TakeBytes(input_bytes),
                  layout.Take<float>(Product(capacity, GroupsOf(shape.inputs))), capacity,
                  GroupsOf(shape.inputs), matrix.scheme},
        .groups = {.counts = counts, .most_each = tokens, .expected_total = tokens * shape.top_k},
        .output = {.values = layout.Take<Bf16>(Product(capacity, PackedRows(matrix)))},
        .tickets = layout.Take<unsigned>(copies)};
    return layout.size();
  };
  const auto arena = device->Allocate(ArenaTag::kWeights, lay_out(ArenaLayout()));
  lay_out(ArenaLayout(arena->data()));
  Fill(RandomCounts(shape, tokens), counts, shape.experts * sizeof(int));
  FillInput(gemm.input, input_bytes);
  for (int i = 0; i < shape.experts * parts; ++i) {
    const RandomValues values = {.key = DeriveKey(2, i), .deviation = 0.02f};
    if (!device->Put(gemm.weights, i / parts, i % parts, values)) {
      return state.SkipWithError("a weight is not finite");
    }
  }
  for (int i = 1; i < copies; ++i) {
    device->Copy({gemm.weights.data, weight_bytes}, gemm.weights.data + i * weight_bytes);
  }

  int multiprocessors = 0;
  Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  Check(cudaDeviceSynchronize());
  const Stream stream = MakeStream();
  Check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < copies; ++i, ++gemm.tickets, gemm.weights.data += weight_bytes) {
    Multiply(gemm, multiprocessors, stream.get());
  }
  const GraphReplay graph = EndCapture(stream.get());
  std::array<Owned<cudaEvent_t, cudaEventDestroy>, 2> marks;
  for (auto& mark : marks) {
    cudaEvent_t event = nullptr;
    Check(cudaEventCreate(&event));
    mark.reset(event);
  }
  while (state.KeepRunning()) {
    // The first replay warms up, and hides the launch of the second.
    for (const auto& mark : marks) {
      Check(cudaGraphLaunch(graph.get(), stream.get()));
      Check(cudaEventRecord(mark.get(), stream.get()));
    }
    Check(cudaStreamSynchronize(stream.get()));
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, marks[0].get(), marks[1].get()));
    state.SetIterationTime(milliseconds / 1e3 / copies);
    std::this_thread::sleep_for(std::chrono::duration<float, std::milli>(6 * milliseconds));
  }
}

void Register(const Shape& shape, std::string_view scheme, const std::vector<int64_t>& tokens) {
  benchmark::RegisterBenchmark(fmt::format("{}/{}", shape.name, scheme), Time, shape,
                               ParseQuantization(scheme))
      ->ArgsProduct({tokens})
      ->Iterations(5)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace
}  // namespace waybill::cuda

int main(int argc, char** argv) {
  using waybill::cuda::Register;
  for (const auto& shape : waybill::cuda::kShapes) {
    if (shape.experts > 1) {
      Register(shape, "w4afp8", {1, 8, 32, 128, 256, 2048, 8192});
    } else {
      Register(shape, "bf16", {1, 32, 256, 8192});
      Register(shape, "w4afp8", {1, 32, 256, 8192});
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
