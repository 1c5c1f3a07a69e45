#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "scheme_fixture.h"

namespace waybill {
namespace {

auto OnEachBackend(const char* name, int group_size = 0) {
  return testing::Combine(testing::Values(SchemeFlags{name, group_size}), EachBackend());
}

std::string NameBackend(const testing::TestParamInfo<SchemeTest::ParamType>& info) {
  return testing::PrintToString(std::get<Backend>(info.param));
}

}  // namespace

// For the tests of every file.
INSTANTIATE_TEST_SUITE_P(bf16, SchemeTest, OnEachBackend("bf16"), NameBackend);
INSTANTIATE_TEST_SUITE_P(block_wise_fp8, SchemeTest, OnEachBackend("block_wise_fp8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(wfp8afp8, SchemeTest, OnEachBackend("wfp8afp8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(w4afp8, SchemeTest, OnEachBackend("w4afp8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(w4afp8_128, SchemeTest, OnEachBackend("w4afp8", 128), NameBackend);
INSTANTIATE_TEST_SUITE_P(w4a8, SchemeTest, OnEachBackend("w4a8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(w8a8, SchemeTest, OnEachBackend("w8a8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(wint8, SchemeTest, OnEachBackend("wint8"), NameBackend);
INSTANTIATE_TEST_SUITE_P(wint4, SchemeTest, OnEachBackend("wint4"), NameBackend);

namespace {

constexpr std::array kDTypes = {DType::kF32, DType::kF16, DType::kBf16};
constexpr std::array kNotFinite = {std::numeric_limits<float>::quiet_NaN(),
                                   -std::numeric_limits<float>::infinity()};

std::vector<MatrixShape> OddShapes(const Quantization& quantization) {
  Scheme rotated_widely = quantization.experts;
  rotated_widely.rotation = 512;
  return {{MatrixRole::kLinear, 1, {130, 48, 7}, 200, quantization.dense},
          {MatrixRole::kGated, 1, {48, 48}, 129, quantization.dense},
          {MatrixRole::kGated, 3, {200, 200}, 48, quantization.experts},
          {MatrixRole::kLinear, 2, {261}, 300, quantization.experts},
          {MatrixRole::kLinear, 2, {9}, 1400, quantization.experts},
          {MatrixRole::kLinear, 1, {9}, 1024, rotated_widely}};
}

template <class Visit>
void ForEachPart(const MatrixShape& shape, const Visit& visit) {
  for (int index = 0; index < shape.count; ++index) {
    for (int part = 0; part < 3 && shape.part_outputs[part] > 0; ++part) visit(index, part);
  }
}

// Each matrix is filled twice, and all its parts are stored before any is read, so that a part
// that keeps old bits or writes on its neighbour shows.
void ExpectReferenceCodes(
    Device& device, const Quantization& quantization,
    const std::function<void(TestWeights&, const Matrix&, int index, int part)>& store) {
  Mismatches mismatches;
  for (const MatrixShape& shape : OddShapes(quantization)) {
    TestWeights weights(device);
    const Matrix matrix = weights.MakeMatrix(shape);
    ForEachPart(shape, [&](int index, int part) { store(weights, matrix, index, part); });
    ForEachPart(shape, [&](int index, int part) {
      const reference::Quantized actual = device.Unpack(matrix, index, part);
      const reference::Quantized& expected = weights.Quantized(matrix, index, part);
      const std::string context = fmt::format("{} x {} inputs, matrix {}, part {}",
                                              shape.part_outputs, shape.inputs, index, part);
      const int groups = expected.groups;
      EXPECT_EQ(actual.groups, groups) << context;
      mismatches.Add(context + ", codes",
                     Mismatch(Split(actual.codes, Product(groups, kGroupSize)),
                              Split(expected.codes, Product(groups, kGroupSize)), {}));
      mismatches.Add(context + ", scales",
                     Mismatch(Split(actual.scales, groups), Split(expected.scales, groups), {}));
    });
  }
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

std::vector<float> RandomPart(TestWeights& weights, const Matrix& matrix, int part) {
  return weights.RandomRows(matrix.shape.part_outputs[part], matrix.shape.inputs, 0.02f);
}

TEST_P(SchemeTest, PutStoresTheReferenceCodesOfEachType) {
  for (const DType dtype : kDTypes) {
    SCOPED_TRACE(fmt::format("DType {}", static_cast<int>(dtype)));
    ExpectReferenceCodes(device(), quantization(),
                         [&](TestWeights& weights, const Matrix& matrix, int i, int part) {
                           const TypedValues values(dtype, RandomPart(weights, matrix, part));
                           weights.Store(matrix, i, part, values.view());
                         });
    if (HasFailure()) return;
  }
}

TEST_P(SchemeTest, PutMakesTheSameRandomValuesAsTheHost) {
  ExpectReferenceCodes(
      device(), quantization(), [](TestWeights& weights, const Matrix& matrix, int i, int part) {
        weights.Store(matrix, i, part, RandomValues{DeriveKey(i, part), 0.001f, 0.02f});
      });
}

TEST_P(SchemeTest, PutStoresZeroBlocksRowsAndParts) {
  ExpectReferenceCodes(
      device(), quantization(), [](TestWeights& weights, const Matrix& matrix, int i, int part) {
        std::vector<float> values = RandomPart(weights, matrix, part);
        const int inputs = matrix.shape.inputs;
        for (int row = 0; row < std::min(kGroupSize, matrix.shape.part_outputs[part]); ++row) {
          const bool whole_row = row == 5 || part == 1;
          std::fill_n(&values[Product(row, inputs)],
                      whole_row ? inputs : std::min(inputs, kGroupSize), 0.0f);
        }
        weights.Store(matrix, i, part, values);
      });
}

// Also checks that a refusal is forgotten by the next call.
void ExpectRefusalOfNonFinite(size_t count, const std::function<bool(const Values&)>& put) {
  for (const DType dtype : kDTypes) {
    for (const size_t at : {size_t{0}, count - 1}) {
      for (const float bad : kNotFinite) {
        std::vector<float> values(count, 0.5f);
        EXPECT_TRUE(put(TypedValues(dtype, values).view()));
        values[at] = bad;
        ASSERT_FALSE(put(TypedValues(dtype, values).view()))
            << bad << " at " << at << " in DType " << static_cast<int>(dtype);
      }
    }
  }
}

TEST_P(SchemeTest, PutRefusesValuesThatAreNotFinite) {
  TestWeights weights(device());
  for (const Scheme& scheme : {quantization().experts, quantization().dense}) {
    const Matrix matrix = weights.MakeMatrix({MatrixRole::kLinear, 1, {131}, 133, scheme});
    ExpectRefusalOfNonFinite(Product(131, 133), [&](const Values& values) {
      return device().Put(matrix, 0, 0, values);
    });
  }
}

class PackingTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, PackingTest, EachBackend(), BackendName());

TEST_P(PackingTest, RoutersAndVectorsMustBeFiniteToo) {
  TestWeights weights(device());
  const Matrix router = weights.MakeMatrix({MatrixRole::kRouter, 1, {7}, 133});
  ExpectRefusalOfNonFinite(
      Product(7, 133), [&](const Values& values) { return device().Put(router, 0, 0, values); });
  const Vector vector = weights.MakeNorm(300);
  ExpectRefusalOfNonFinite(
      290, [&](const Values& values) { return device().Put(vector, 10, 290, values); });
}

}  // namespace
}  // namespace waybill
