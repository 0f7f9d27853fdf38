// One element of each dtype, and its conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "tilewright/tensor.h"

namespace tilewright {

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = static_cast<uint16_t>(std::isnan(value) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16);
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFF;
    uint32_t narrow = 0x7E00;
    if (std::abs(value) < 0x1p-14F) {
      // The sum's last place is worth 2^-24, as a subnormal's is, so the addition does the rounding.
      narrow = std::bit_cast<uint32_t>(std::abs(value) + 0.5F) & 0x7FF;
    } else if (!std::isnan(value)) {
      narrow = std::min((magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00U);
    }
    bits = static_cast<uint16_t>(narrow | (wide >> 16 & 0x8000));
  }
  static Float16 from_bits(uint32_t pattern) { return std::bit_cast<Float16>(static_cast<uint16_t>(pattern)); }
  operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const float finite = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                           : std::bit_cast<float>((magnitude << 13) + (112U << 23));
    const float value = magnitude < 0x7C00 ? finite : std::bit_cast<float>(magnitude << 13 | 0x7F800000);
    return (bits & 0x8000) != 0 ? -value : value;
  }
};

/// An 8-bit float is read as the fp16 with the same fields, times a power of two for the difference in bias.
template <DType Flavour>
struct Float8 {
  static constexpr float kRebias = Flavour == DType::Float8E5M2 ? 1 : (Flavour == DType::Float8E4M3 ? 256 : 128);
  uint8_t bits = 0;

  operator float() const {
    if constexpr (Flavour == DType::Float8E5M2) return Float16::from_bits(bits << 8U);
    const bool is_nan = Flavour == DType::Float8E4M3 ? (bits & 0x7F) == 0x7F : bits == 0x80;
    if (is_nan) return std::numeric_limits<float>::quiet_NaN();
    return Float16::from_bits((bits & 0x80U) << 8 | (bits & 0x7FU) << 7) * kRebias;
  }
};

/// Calls `visit(T{})` with the element type of a dtype that kernels can write: float16 or wider.
template <class Visitor>
decltype(auto) visit_writable(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::Float16: return visit(Float16{});
    case DType::BFloat16: return visit(BFloat16{});
    case DType::Float32: return visit(float{});
    default: return visit(double{});
  }
}

template <class Visitor>
decltype(auto) visit_floating(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::Float8E4M3: return visit(Float8<DType::Float8E4M3>{});
    case DType::Float8E4M3Fnuz: return visit(Float8<DType::Float8E4M3Fnuz>{});
    case DType::Float8E5M2: return visit(Float8<DType::Float8E5M2>{});
    default: return visit_writable(dtype, visit);
  }
}

/// Bools are visited as bytes.
template <class Visitor>
decltype(auto) visit_integral(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::Int8: return visit(int8_t{});
    case DType::Int16: return visit(int16_t{});
    case DType::Int32: return visit(int32_t{});
    case DType::Int64: return visit(int64_t{});
    default: return visit(uint8_t{});
  }
}

inline int64_t read_int(const TensorView& tensor, int64_t offset) {
  return visit_integral(tensor.dtype, [&]<class T>(T) -> int64_t { return static_cast<T*>(tensor.data)[offset]; });
}

inline double read_float(const TensorView& tensor, int64_t offset) {
  return visit_floating(tensor.dtype, [&]<class T>(T) -> double { return static_cast<T*>(tensor.data)[offset]; });
}

template <class T>
T round_to(double value) {
  if constexpr (std::is_same_v<T, double>) {
    return value;
  } else {
    return T(static_cast<float>(value));
  }
}

inline void write_float(const TensorView& tensor, int64_t offset, double value) {
  visit_writable(tensor.dtype, [&]<class T>(T) { static_cast<T*>(tensor.data)[offset] = round_to<T>(value); });
}

/// The dtype in which sums and statistics are kept.
constexpr DType accumulator_of(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace tilewright
