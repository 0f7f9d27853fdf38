// The values of 4-bit codes and of scales, one at a time.
#pragma once

#include <array>

#include "core/float8.h"
#include "tilewright/weights.h"

namespace tilewright {

inline constexpr std::array<float, 16> kInt4Values = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
inline constexpr std::array<float, 16> kUInt4Values = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
inline constexpr std::array<float, 16> kFloat4Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                        -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

constexpr const std::array<float, 16>& values_of(Packing packing) {
  return packing == Packing::Int4 ? kInt4Values : (packing == Packing::UInt4 ? kUInt4Values : kFloat4Values);
}

/// e8m0
struct PowerOfTwo {
  uint8_t bits = 0;

  operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
  }
};

/// Calls `visit(T{})` with the element type of scales.
template <class Visitor>
decltype(auto) visit_scale(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::UInt8: return visit(PowerOfTwo{});
    case DType::Float8E4M3: return visit(Float8<DType::Float8E4M3>{});
    case DType::Float16: return visit(Float16{});
    case DType::BFloat16: return visit(BFloat16{});
    default: return visit(float{});
  }
}

}  // namespace tilewright
