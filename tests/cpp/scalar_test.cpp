// Every bit pattern of the narrow float formats, against the formats' definitions.
#include "core/scalar.h"

#include <gtest/gtest.h>

#include "support/formats.h"

namespace tilewright::test {
namespace {

template <class T>
void expect_decodes_every_pattern(DType dtype) {
  using Bits = decltype(T{}.bits);
  for (uint32_t bits = 0; bits <= std::numeric_limits<Bits>::max(); ++bits) {
    const double expected = value_of_pattern(dtype, bits);
    const double actual = static_cast<float>(std::bit_cast<T>(static_cast<Bits>(bits)));
    ASSERT_TRUE(same_value(actual, expected)) << "pattern " << bits << " gave " << actual << ", not " << expected;
    ASSERT_TRUE(std::isnan(expected) || std::signbit(actual) == std::signbit(expected)) << "pattern " << bits;
  }
}

/// Tries each finite value, the midpoint above it, and the floats on both sides of that midpoint.
template <class T>
void expect_rounds_to_nearest_even(DType dtype) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (uint32_t bits = 0; std::isfinite(value_of_pattern(dtype, bits)); ++bits) {
    const double value = value_of_pattern(dtype, bits);
    const double next = value_of_pattern(dtype, bits + 1);
    const double step = std::isinf(next) ? value - value_of_pattern(dtype, bits - 1) : next - value;
    const auto middle = static_cast<float>(value + step / 2);
    for (const auto& [x, expected] : {std::pair{static_cast<float>(value), bits},
                                      {std::nextafter(middle, 0.F), bits},
                                      {middle, bits + bits % 2},
                                      {std::nextafter(middle, kInfinity), bits + 1}}) {
      ASSERT_EQ(T(x).bits, expected) << x;
      ASSERT_EQ(T(-x).bits, expected | 0x8000) << -x;
    }
  }
  EXPECT_EQ(T(kInfinity), kInfinity);
  EXPECT_EQ(T(-std::numeric_limits<float>::max()), -kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(T(std::bit_cast<float>(nan))))) << nan;
  }
}

TEST(Scalar, DecodesEveryPattern) {
  expect_decodes_every_pattern<Float16>(DType::Float16);
  expect_decodes_every_pattern<BFloat16>(DType::BFloat16);
  expect_decodes_every_pattern<Float8<DType::Float8E4M3>>(DType::Float8E4M3);
  expect_decodes_every_pattern<Float8<DType::Float8E4M3Fnuz>>(DType::Float8E4M3Fnuz);
  expect_decodes_every_pattern<Float8<DType::Float8E5M2>>(DType::Float8E5M2);
}

TEST(Scalar, RoundsToNearestEven) {
  expect_rounds_to_nearest_even<Float16>(DType::Float16);
  expect_rounds_to_nearest_even<BFloat16>(DType::BFloat16);
}

}  // namespace
}  // namespace tilewright::test
