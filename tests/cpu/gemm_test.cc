#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "cpu/cpu.h"
#include "tested_kernels.h"

namespace waybill::cpu {
namespace {

uint32_t Bits(float x) { return std::bit_cast<uint32_t>(x); }

std::vector<float> RandomFloats(uint64_t key, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = RandomValues{key, 0.1f, 1}.At(i);
  return values;
}

// One linear layer on one target.
class Layer {
 public:
  Layer(const Kernels& kernels, const Scheme& scheme, int outputs, int inputs, const Values& values)
      : kernels_(kernels),
        device_(MakeDevice({.threads = 1, .simd_target = std::string(kernels.target)})),
        matrix_{{.part_outputs = {outputs}, .inputs = inputs, .scheme = scheme}},
        arena_(device_->Allocate(ArenaTag::kWeights, device_->PackedBytes(matrix_.shape))) {
    matrix_.data = arena_->data();
    EXPECT_TRUE(device_->Put(matrix_, 0, 0, values));
  }

  reference::Quantized Unpack() { return device_->Unpack(matrix_, 0, 0); }

  // The fp32 sums, as [row][output].
  std::vector<float> Multiply(const std::vector<float>& values, int rows) const {
    const PackedMatrix matrix(matrix_);
    std::vector<std::byte> inputs(rows * matrix.row_bytes());
    for (int row = 0; row < rows; ++row) {
      kernels_.quantize(&values[Product(row, matrix.shape.inputs)], matrix,
                        &inputs[row * matrix.row_bytes()]);
    }
    std::vector<float> out(Product(rows, matrix.result_width()));
    const Gemm gemm = {
        .matrix = matrix, .inputs = inputs.data(), .finish = Finish::kDivide, .out = out.data()};
    for (int panel = 0; panel < matrix.panels; ++panel) {
      kernels_.multiply(gemm, {.count = rows}, panel);
    }
    return out;
  }

 private:
  Kernels kernels_;
  std::unique_ptr<Device> device_;
  Matrix matrix_;
  std::unique_ptr<Arena> arena_;
};

struct NamedScheme {
  const char* name;
  int group_size = 0;

  Scheme scheme() const { return ParseQuantization(name, group_size).experts; }
};

class GemmTest : public testing::TestWithParam<NamedScheme> {};

INSTANTIATE_TEST_SUITE_P(Schemes, GemmTest,
                         testing::ValuesIn<NamedScheme>({{"bf16"},
                                                         {"wint8"},
                                                         {"wint4"},
                                                         {"block_wise_fp8"},
                                                         {"wfp8afp8"},
                                                         {"w4afp8", -1},
                                                         {"w4afp8", 128},
                                                         {"w4a8", -1},
                                                         {"w4a8", 128},
                                                         {"w8a8"}}),
                         [](const auto& each) {
                           return each.param.name + ("_" + std::to_string(each.index));
                         });

TEST_P(GemmTest, EqualsTheReferenceBitForBitInEveryTile) {
  constexpr int kOutputs = 147;
  constexpr int kInputs = 301;
  constexpr int kRows = kBlockRows;
  const Scheme scheme = GetParam().scheme();
  std::vector<float> weights = RandomFloats(1, Product(kOutputs, kInputs));
  std::vector<float> rows = RandomFloats(2, Product(kRows, kInputs));
  weights[5] = rows[7] = 3000;  // Leaves subnormal e4m3 codes around it.
  std::fill_n(&weights[Product(9, kInputs)], kInputs, 0.0f);
  std::fill_n(&rows[Product(2, kInputs)], kInputs, 0.0f);
  const reference::Quantized w = reference::QuantizeWeights(weights, kInputs, scheme);
  const reference::Quantized x = reference::QuantizeRows(rows, kInputs, scheme);
  std::vector<float> expected(Product(kRows, kOutputs));
  for (int i = 0; i < kRows * kOutputs; ++i) {
    expected[i] = reference::Dot(w, i % kOutputs, x, i / kOutputs, scheme);
  }

  for (const Kernels& kernels : TestedKernels()) {
    SCOPED_TRACE(kernels.target);
    Layer layer(kernels, scheme, kOutputs, kInputs, HostValues{DType::kF32, weights.data()});
    ASSERT_TRUE(layer.Unpack() == w);
    for (const int count : {1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15, 16, kRows}) {
      const std::vector<float> out = layer.Multiply(rows, count);
      for (int i = 0; i < count * kOutputs; ++i) {
        ASSERT_EQ(Bits(out[i]), Bits(expected[i])) << "element " << i << " of " << count << " rows";
      }
    }
  }
}

TEST_P(GemmTest, RandomValuesPackAsTheirDefinition) {
  const Scheme scheme = GetParam().scheme();
  const reference::Quantized w =
      reference::QuantizeWeights(RandomFloats(3, Product(20, 131)), 131, scheme);
  for (const Kernels& kernels : TestedKernels()) {
    Layer layer(kernels, scheme, 20, 131, RandomValues{3, 0.1f, 1});
    EXPECT_TRUE(layer.Unpack() == w) << kernels.target;
  }
}

TEST_P(GemmTest, ANanReachesEveryOutputOfItsRowAndNoOther) {
  std::vector<float> rows = RandomFloats(4, Product(3, 200));
  rows[200 + 150] = NAN;
  for (const Kernels& kernels : TestedKernels()) {
    const Layer layer(kernels, GetParam().scheme(), 70, 200, RandomValues{5, 0, 1});
    const std::vector<float> out = layer.Multiply(rows, 3);
    for (int i = 0; i < 3 * 70; ++i) ASSERT_EQ(std::isnan(out[i]), i / 70 == 1) << kernels.target;
  }
}

// Without a rotation, every code can be at either end of its range, in each pattern of four signs.
TEST(GemmVectorsTest, TheLargestIntegerSumsAreExact) {
  constexpr int kPatterns = 16;
  const auto is_low = [](int pattern, int k) { return (pattern >> k % 4 & 1) != 0; };
  for (const auto& [element, highest] : {std::pair(Element::kInt4, 7), {Element::kInt8, 127}}) {
    std::vector<uint8_t> codes;
    std::vector<float> rows;
    for (int i = 0; i < kPatterns * kGroupSize; ++i) {
      codes.push_back(is_low(i / kGroupSize, i) ? -highest - 1 : highest);
      rows.push_back(is_low(i / kGroupSize, i) ? -127 : 127);
    }
    const std::vector<float> scales(kPatterns, 1);
    for (const Kernels& kernels : TestedKernels()) {
      const Layer layer(kernels, {.weight = element, .activation = Element::kInt8}, kPatterns,
                        kGroupSize, QuantizedValues{codes.data(), scales.data()});
      const std::vector<float> out = layer.Multiply(rows, kPatterns);
      for (int i = 0; i < kPatterns * kPatterns; ++i) {
        float sum = 0;
        for (int k = 0; k < kGroupSize; ++k) {
          sum += rows[i / kPatterns * kGroupSize + k] *
                 static_cast<int8_t>(codes[i % kPatterns * kGroupSize + k]);
        }
        ASSERT_EQ(out[i], sum) << kernels.target << ", element " << i;
      }
    }
  }
}

TEST(GemmVectorsTest, OneOutputMatchesTheDocumentedBits) {
  std::vector<float> w(256);
  std::vector<float> x(256);
  for (int k = 0; k < 256; ++k) {
    w[k] = static_cast<float>(37 * k * k % 101 - 50) / 64;
    x[k] = static_cast<float>(29 * k * k % 53 - 26) / 8;
  }
  const std::pair<NamedScheme, uint32_t> cases[] = {
      {{"w4afp8", -1}, 0x41fe51e3}, {{"w4afp8", 128}, 0x42004b7c}, {{"w4a8", 128}, 0x41fa0b0e}};
  for (const Kernels& kernels : TestedKernels()) {
    for (const auto& [named, bits] : cases) {
      const Layer layer(kernels, named.scheme(), 1, 256, HostValues{DType::kF32, w.data()});
      EXPECT_EQ(Bits(layer.Multiply(x, 1)[0]), bits) << kernels.target << " " << named.name;
    }
  }
}

}  // namespace
}  // namespace waybill::cpu
