// The C++ interface of quantisation. The Python tests cover its numbers on every backend.
#include "tilewright/quantize.h"

#include <gtest/gtest.h>

#include <numeric>
#include <stdexcept>
#include <vector>

#include "tilewright/moe.h"

namespace tilewright {
namespace {

/// Each buffer has exactly its size, so that a sanitizer sees any access past one.
struct Int4Matrix {
  Int4Matrix(int64_t rows, int64_t depth)
      : codes(rows * depth / 2),
        scales(rows * depth / 16),
        offsets(scales.size()),
        weights{{codes.data(), DType::UInt8, {1, rows, depth / 2}},
                {.packing = Packing::Int4,
                 .scales = {scales.data(), DType::Float32, {1, rows, depth / 16}},
                 .offsets = {offsets.data(), DType::Float32, {1, rows, depth / 16}},
                 .block_depth = 16}} {}

  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<float> offsets;
  Weights weights;
};

TEST(Quantize, EvenlySpacedNumbersSurviveInt4AndAProduct) {
  constexpr int64_t kRows = 3, kDepth = 48;
  std::vector<float> numbers(kRows * kDepth);
  std::iota(numbers.begin(), numbers.end(), 0.F);
  const Int4Matrix matrix(kRows, kDepth);
  quantize({.input = {numbers.data(), DType::Float32, {1, kRows, kDepth}}}, matrix.weights);
  EXPECT_EQ(matrix.codes[0], 0x98);
  EXPECT_EQ(matrix.offsets[1], 24);

  std::vector<float> decoded(numbers.size());
  dequantize(matrix.weights, {decoded.data(), DType::Float32, {1, kRows, kDepth}});
  EXPECT_EQ(decoded, numbers);

  for (const int64_t tokens : {1, 9}) {
    const std::vector<float> ones(tokens * kDepth, 1);
    std::vector<float> sums(tokens * kRows);
    grouped_linear({.x = {ones.data(), DType::Float32, {tokens, kDepth}}, .weights = matrix.weights},
                   {sums.data(), DType::Float32, {tokens, kRows}});
    EXPECT_EQ(std::vector(sums.end() - kRows, sums.end()), (std::vector<float>{1128, 3432, 5736}));
  }
}

TEST(Quantize, ABadResultThrowsBeforeAnythingIsWritten) {
  const std::vector<float> numbers(32, 1);
  Int4Matrix matrix(1, 32);
  matrix.weights.quantization.block_depth = 32;
  EXPECT_THROW(quantize({.input = {numbers.data(), DType::Float32, {1, 1, 32}}}, matrix.weights),
               std::invalid_argument);
  EXPECT_EQ(matrix.codes, std::vector<uint8_t>(16));
}

}  // namespace
}  // namespace tilewright
