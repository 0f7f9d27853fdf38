// The narrow float formats, from their definitions.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "tilewright/tensor.h"

namespace tilewright::test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

inline bool same_value(long double a, long double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

constexpr int fraction_bits(DType dtype) {
  switch (dtype) {
    case DType::Float8E5M2: return 2;
    case DType::BFloat16: return 7;
    case DType::Float16: return 10;
    case DType::Float32: return 23;
    case DType::Float64: return 52;
    default: return 3;
  }
}

/// For floats of one or two bytes.
inline double value_of_pattern(DType dtype, uint32_t bits) {
  const int sign_bit = 8 * size_of(dtype) - 1;
  const int point = fraction_bits(dtype);
  const int top_exponent = (1 << (sign_bit - point)) - 1;
  const int exponent = static_cast<int>(bits >> point) & top_exponent;
  const int fraction = static_cast<int>(bits) & ((1 << point) - 1);
  const double sign = bits >> sign_bit != 0 ? -1 : 1;
  int bias = top_exponent / 2;
  if (dtype == DType::Float8E4M3Fnuz) {
    if (bits == 0x80) return kNan;
    ++bias;
  } else if (dtype == DType::Float8E4M3) {
    if (exponent == top_exponent && fraction == 7) return kNan;
  } else if (exponent == top_exponent) {
    return fraction == 0 ? sign * kInf : kNan;
  }
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - bias - point);
  return sign * std::ldexp(fraction + (1 << point), exponent - bias - point);
}

}  // namespace tilewright::test
