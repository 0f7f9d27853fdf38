// Every kind of code on every instruction set. Tensors have no margins, so that a sanitizer sees an access past one.
#include "core/scalar.h"
#include "support/sums.h"
#include "tilewright/moe.h"
#include "tilewright/quantize.h"

namespace tilewright::test {
namespace {

struct Kind {
  DType dtype;
  Packing packing = Packing::None;
  bool has_offsets = false;
};

constexpr Kind kKinds[] = {{DType::Float8E4M3},
                           {DType::Float8E4M3Fnuz},
                           {DType::Int8},
                           {DType::UInt8, Packing::None, true},
                           {DType::UInt8, Packing::Int4},
                           {DType::UInt8, Packing::Int4, true},
                           {DType::UInt8, Packing::UInt4, true},
                           {DType::UInt8, Packing::Float4}};

double value_of_code(Kind kind, uint8_t byte, int64_t depth) {
  const int nibble = depth % 2 == 0 ? byte & 15 : byte >> 4;
  switch (kind.packing) {
    case Packing::Int4: return nibble < 8 ? nibble : nibble - 16;
    case Packing::UInt4: return nibble;
    case Packing::Float4: return (nibble < 8 ? 1 : -1) * std::array{0., .5, 1., 1.5, 2., 3., 4., 6.}[nibble % 8];
    case Packing::None: break;
  }
  if (is_float8(kind.dtype)) return value_of_pattern(kind.dtype, byte);
  return kind.dtype == DType::Int8 && byte >= 128 ? byte - 256 : byte;
}

/// Scales are powers of two and offsets are whole steps, so every dtype holds the numbers exactly.
class RandomCodes {
 public:
  RandomCodes(int64_t matrices, int64_t rows, int64_t depth, Kind kind, Random& random) {
    const int per_byte = kind.packing == Packing::None ? 1 : 2;
    int64_t group = random.pick({16, 32, 128, 0});
    if (per_byte == 2 && group > 0 && depth % group != 0) group = 16;
    const int64_t block_rows = random.pick({1, 1, 1, 16}), groups = group == 0 ? 1 : ceil_div(depth, group);
    const std::vector grid = {matrices, ceil_div(rows, block_rows), groups};
    const DType scale_dtype =
        random.pick({DType::Float32, DType::BFloat16, kind.has_offsets ? DType::Float16 : DType::UInt8});
    const Tensor codes(kind.dtype, {matrices, rows, depth / per_byte}), scales(scale_dtype, grid),
        offsets(scale_dtype, grid);
    std::vector<double> steps(scales.size());
    for (int64_t n = 0; n < scales.size(); ++n) {
      const auto exponent = static_cast<int>(random.between(-5, -3));
      steps[n] = std::ldexp(1, exponent);
      scale_dtype == DType::UInt8 ? scales.set_bits(n, 127 + exponent) : scales.set_real(n, steps[n]);
      if (kind.has_offsets) offsets.set_real(n, static_cast<double>(random.between(-8, 0)) * steps[n]);
    }
    auto* bytes = static_cast<uint8_t*>(codes.view().data);
    for (int64_t n = 0; n < codes.size(); ++n) {
      // The quantiser gives neither NaN nor -128.
      do bytes[n] = random.bits() % 256;
      while (std::isnan(value_of_code(kind, bytes[n], 0)) || (kind.dtype == DType::Int8 && bytes[n] == 128));
    }
    for (int64_t n = 0; n < matrices * rows * depth; ++n) {
      const int64_t d = n % depth, row = n / depth % rows, matrix = n / depth / rows;
      const int64_t block = scales.view().offset(matrix, row / block_rows, group == 0 ? 0 : d / group);
      Expected& number = numbers.emplace_back();
      number.add(value_of_code(kind, bytes[n / per_byte], d) * steps[block]);
      if (kind.has_offsets) number.add(offsets.real(block));
    }
    weights = {codes, {kind.packing, scales, kind.has_offsets ? offsets.view() : TensorView(), {}, block_rows, group}};
    owned_ = {codes, scales, offsets};
  }

  Weights weights;
  std::vector<Expected> numbers;

 private:
  std::vector<Tensor> owned_;
};

class Codes : public WithRandomSizes {
 protected:
  static void check_product(Kind kind, int64_t rows, int64_t columns, int64_t depth, Random& random) {
    const int64_t experts = random.between(1, 2);
    const RandomCodes codes(experts, columns, depth, kind, random);
    const Tensor x = filled({draw_dtype(random), {rows, depth}}, random), out(x.view().dtype, {rows, columns});
    const Tensor ids(DType::Int32, {rows, 1});
    for (int64_t r = 0; r < rows; ++r) ids.set_bits(r, random.between(0, experts - 1));
    grouped_linear({.x = x, .weights = codes.weights, .routing = {.expert_ids = ids}}, out);

    std::vector<Expected> sums(out.size());
    const std::vector<double> xs = x.reals();
    for (int64_t at = 0; at < out.size(); ++at) {
      const int64_t r = at / columns, first = (ids.integer(r) * columns + at % columns) * depth;
      for (int64_t d = 0; d < depth; ++d) {
        sums[at].value += xs[r * depth + d] * codes.numbers[first + d].value;
        sums[at].size += std::abs(xs[r * depth + d]) * codes.numbers[first + d].size;
      }
    }
    expect_close(out, sums, "out");
  }

  static int64_t draw_depth(Kind kind, Random& random) {
    return kind.packing == Packing::None ? near(random, {4, 32, 64, 260, 530}) : random.pick({16, 48, 128, 288, 640});
  }
};

TEST_P(Codes, ProductsMatchFp64) {
  for_each_seed(8, [](Random& random) {
    for (const Kind kind : kKinds) {
      const int64_t rows = near(random, {2, 2, 8, 33}), columns = near(random, {3, 16, 33, 70});
      check_product(kind, rows, columns, draw_depth(kind, random), random);
    }
  });
}

// Wide vectors take these a strip at a time, and a strip has 512 or 1024 elements of each column.
TEST_P(Codes, DeepProductsOfSomeRowsMatchFp64) {
  for_each_seed(3, [](Random& random) {
    for (const Kind kind : kKinds) {
      const int64_t rows = near(random, {20, 29}), columns = near(random, {3, 8, 25});
      const int64_t depth =
          random.pick({512, 592, 1024, 1168}) + (kind.packing == Packing::None ? random.between(0, 3) : 0);
      check_product(kind, rows, columns, depth, random);
    }
  });
}

TEST_P(Codes, DecodeExactlyAndComeBackUnderTheirScales) {
  for_each_seed(4, [](Random& random) {
    for (const Kind kind : kKinds) {
      const std::vector shape = {random.between(1, 2), near(random, {2, 16}), draw_depth(kind, random)};
      const RandomCodes codes(shape[0], shape[1], shape[2], kind, random);
      std::vector<double> expected(codes.numbers.size());
      std::ranges::transform(codes.numbers, expected.begin(), &Expected::value);
      const Tensor decoded(draw_dtype(random), shape), again(DType::Float32, shape);
      dequantize(codes.weights, decoded);
      ASSERT_EQ(decoded.reals(), expected);
      if (kind.has_offsets) continue;

      const Tensor fresh(kind.dtype, {shape[0], shape[1], codes.weights.values.sizes[2]});
      const Weights requantized{fresh, codes.weights.quantization};
      quantize({.input = decoded, .scales_given = true}, requantized);
      dequantize(requantized, again);
      ASSERT_EQ(again.reals(), expected);
    }
  });
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(Codes);

}  // namespace
}  // namespace tilewright::test
