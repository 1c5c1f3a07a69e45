#include "cpu/cpu.h"

#include <gmock/gmock.h>

#include <cstring>

#include "base/errors.h"
#include "device/arena_layout.h"

namespace waybill::cpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kTokens = 150;  // Ends inside a third page.

// No width is a multiple of any vector's, and the query groups outgrow a tile.
DecoderShape OddShape(const char* quantization, bool interleaved) {
  return {.vocabulary = 1237,
          .hidden = 141,
          .layers = 2,
          .heads = 14,
          .kv_heads = 2,
          .head_dim = 22,
          .dense_width = 75,
          .moe_layers = 1,
          .experts = 21,
          .top_k = 3,
          .expert_width = 43,
          .rope = {{1, 0.5f, 0.1f, 0.03f, 0.001f}, interleaved, 1.1f},
          .norm_epsilon = 1e-5f,
          .attention_scale = 0.3f,
          .residual_scale = 0.7f,
          .logit_divisor = 0.5f,
          .quantization = ParseQuantization(quantization)};
}

// Two layers of random weights that use every operation.
class RandomModel {
 public:
  RandomModel(const DecoderShape& shape, const Options& options)
      : shape_(shape),
        device_(MakeDevice(options)),
        weights_(device_->Allocate(ArenaTag::kWeights, 8 << 20)),
        layout_(weights_->data()),
        cache_(device_->Allocate(ArenaTag::kCache, 3 * device_->PageBytes(shape))),
        executor_(device_->MakeExecutor(
            shape,
            {.rows = kTokens, .ranges = 1, .context = kTokens, .draws = kTokens, .tops = 1000})) {
    std::memset(cache_->data(), 0xff, cache_->size());  // NaN throughout.
    executor_->Bind(*cache_, MakePass());
  }

  // All that one sequence gives, run `chunk` rows at a time: a string of bytes for each kind.
  std::array<std::string, 5> Run(int chunk) {
    std::array<std::string, 5> bytes;
    for (int first = 0; first < kTokens; first += chunk) {
      const StepResult result = executor_->Run(MakeStep(first, std::min(chunk, kTokens - first)));
      for (const DrawResult& draw : result.draws) EXPECT_NE(draw.token, kNoToken);
      Append<float>(executor_->ReadLogits(), bytes[0]);
      Append(result.routes, bytes[1]);
      Append(result.draws, bytes[2]);
      Append(result.tops, bytes[3]);
      Append(result.kept_sets, bytes[4]);
    }
    return bytes;
  }

 private:
  template <class T>
  static void Append(std::span<const T> values, std::string& bytes) {
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  }

  static Step MakeStep(int first, int count) {
    Step step = {.ranges = {{.first_position = first, .count = count}}, .pages = {2, 0, 1}};
    for (int row = 0; row < count; ++row) {
      const int position = first + row;
      step.tokens.push_back(position * 97 % 1237);
      step.draws.push_back({.row = row,
                            .noise_key = NoiseKey(1, 0, position),
                            .temperature = 0.4f * static_cast<float>(position % 4),
                            .top_k = position % 5 * 100,
                            .top_p = position % 7 == 0 ? 1 : 0.9f,
                            .mode = static_cast<LogprobMode>(position % 3),
                            .tops = {row * 5, 5},
                            .kept_set = row});
    }
    return step;
  }

  Matrix MakeMatrix(const MatrixShape& shape) {
    const Matrix matrix = {shape, layout_.TakeBytes(device_->PackedBytes(shape))};
    for (int index = 0; index < shape.count; ++index) {
      for (int part = 0; part < 3 && shape.part_outputs[part] > 0; ++part) {
        EXPECT_TRUE(device_->Put(matrix, index, part, RandomValues{Mix64(++key_), 0, 0.1f}));
      }
    }
    return matrix;
  }

  Vector MakeVector(int size, float mean) {
    const Vector vector = {size, layout_.Take<float>(size)};
    EXPECT_TRUE(device_->Put(vector, 0, size, RandomValues{Mix64(++key_), mean, 0.1f}));
    return vector;
  }

  Mlp MakeMlp(int count, int width, const Scheme& scheme) {
    return {{MakeMatrix({MatrixRole::kGated, count, {width, width}, shape_.hidden, scheme})},
            {MakeMatrix({MatrixRole::kLinear, count, {shape_.hidden}, width, scheme})}};
  }

  AttentionBlock MakeAttention(int layer) {
    const Scheme& scheme = shape_.quantization.dense;
    const int q = shape_.heads * shape_.head_dim;
    const int kv = shape_.kv_heads * shape_.head_dim;
    return {.layer = layer,
            .norm = MakeVector(shape_.hidden, 1),
            .qkv = {MakeMatrix({MatrixRole::kLinear, 1, {q, kv, kv}, shape_.hidden, scheme}),
                    MakeVector(q + 2 * kv, 0)},
            .q_norm = MakeVector(shape_.head_dim, 1),
            .k_norm = MakeVector(shape_.head_dim, 1),
            .out = {MakeMatrix({MatrixRole::kLinear, 1, {shape_.hidden}, q, scheme})}};
  }

  MoeBlock MakeMoe() {
    const Mlp experts = MakeMlp(shape_.experts, shape_.expert_width, shape_.quantization.experts);
    return {.norm = MakeVector(shape_.hidden, 1),
            .router = {MakeMatrix({MatrixRole::kRouter, 1, {shape_.experts}, shape_.hidden}),
                       MakeVector(shape_.experts, 0), Gate::kSoftmax, /*runs=*/3, /*kept_runs=*/2},
            .gate_up = experts.gate_up.weights,
            .down = experts.down.weights,
            .shared = MakeMlp(1, shape_.expert_width, shape_.quantization.dense)};
  }

  Pass MakePass() {
    const HeadBlock head = {
        MakeVector(shape_.hidden, 1),
        MakeMatrix({MatrixRole::kLinear, 1, {shape_.vocabulary}, shape_.hidden})};
    const std::array attention = {MakeAttention(0), MakeAttention(1)};
    const DenseBlock dense = {MakeVector(shape_.hidden, 1),
                              MakeMlp(1, shape_.dense_width, shape_.quantization.dense)};
    return [head, attention, dense, moe = MakeMoe()](Operations& operations) {
      operations.Embed(head.weights);
      operations.Attend(attention[0]);
      operations.FeedForward(dense);
      operations.Attend(attention[1]);
      operations.Route(moe);
      operations.RunExperts(moe);
      operations.Combine(moe);
      operations.Head(head);
      operations.Sample();
    };
  }

  DecoderShape shape_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> weights_;
  ArenaLayout layout_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Executor> executor_;
  uint64_t key_ = 0;
};

TEST(CpuTest, APassGivesTheSameBitsForEveryTargetThreadCountAndChunk) {
  bool interleaved = false;
  for (const char* name : {"bf16", "wint4", "wfp8afp8", "w4afp8", "w4a8"}) {
    const DecoderShape shape = OddShape(name, interleaved = !interleaved);
    const auto expected = RandomModel(shape, {.threads = 1}).Run(kTokens);
    for (const std::string& target : SimdTargets()) {
      for (const auto& [threads, chunk] : {std::pair(1, 1), {2, 7}, {5, 65}}) {
        EXPECT_TRUE(RandomModel(shape, {threads, target}).Run(chunk) == expected)
            << name << " on " << target << ", " << threads << " threads, chunks of " << chunk;
      }
    }
  }
}

TEST(CpuTest, EachDeviceKeepsItsOwnTarget) {
  const std::vector<std::string> targets = SimdTargets();
  const auto best = MakeDevice({.threads = 3});
  const auto worst = MakeDevice({.threads = 1, .simd_target = targets.back()});
  EXPECT_EQ(best->name(), "CPU (" + targets.front() + ", 3 threads)");
  EXPECT_EQ(worst->name(), "CPU (" + targets.back() + ", 1 thread)");
}

TEST(CpuTest, RefusesWhatItCannotDoAndSaysWhy) {
  EXPECT_THAT([] { MakeDevice({.simd_target = "SSE2"}); },
              ThrowsMessage<ConfigError>(HasSubstr("use one of " + SimdTargets().front())));
  EXPECT_THAT([] { MakeDevice({.threads = -1}); },
              ThrowsMessage<ConfigError>(HasSubstr("--threads is -1")));
  const auto device = MakeDevice({.threads = 1});
  EXPECT_THAT([&] { device->CheckSupport({.head_dim = 513}); },
              ThrowsMessage<ConfigError>(HasSubstr("head_dim is 513")));
  EXPECT_THAT([&] { device->Allocate(ArenaTag::kCache, device->memory().total + 1); },
              ThrowsMessage<ConfigError>(HasSubstr("--max-total-tokens")));
}

}  // namespace
}  // namespace waybill::cpu
