// The floating-point formats, their conversions and the accurate functions.
#pragma once

#include "dialect/instructions.h"

namespace tw {

#define TW_FUNCTION(name, library)                                 \
  TW_DEVICE float name(float x) { return TW_MATH_32(library)(x); } \
  TW_DEVICE double name(double x) { return TW_MATH_64(library)(x); }
TW_FUNCTION(exp, exp)
TW_FUNCTION(exp2, exp2)
TW_FUNCTION(log, log)
TW_FUNCTION(log2, log2)
TW_FUNCTION(sin, sin)
TW_FUNCTION(cos, cos)
TW_FUNCTION(tanh, tanh)
TW_FUNCTION(erf, erf)
TW_FUNCTION(sqrt, sqrt)
TW_FUNCTION(floor, floor)
TW_FUNCTION(round_even, rint)
TW_FUNCTION(abs, fabs)
#undef TW_FUNCTION

TW_DEVICE float pow(float x, float y) { return TW_MATH_32(pow)(x, y); }
TW_DEVICE double pow(double x, double y) { return TW_MATH_64(pow)(x, y); }
TW_DEVICE float fma(float a, float b, float c) { return TW_MATH_32(fma)(a, b, c); }
TW_DEVICE double fma(double a, double b, double c) { return TW_MATH_64(fma)(a, b, c); }
/// If one is NaN, the other.
TW_DEVICE float max_number(float a, float b) { return TW_MATH_32(fmax)(a, b); }
TW_DEVICE double max_number(double a, double b) { return TW_MATH_64(fmax)(a, b); }

TW_DEVICE float infinity() { return bit_cast<float>(0x7F800000U); }
TW_DEVICE float not_a_number() { return bit_cast<float>(0x7FC00000U); }

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

/// A float of which tile products may use only the first 11 significant bits.
struct Tf32 {
  float value;
};

template <int MantissaBits, int Bias, int Largest, int NanBits>
struct Float8 {
  static constexpr int kMantissaBits = MantissaBits, kBias = Bias, kLargest = Largest, kNanBits = NanBits;
  uint8_t bits;
};
using Float8E4M3 = Float8<3, 7, 448, 0x7F>;
using Float8E4M3Fnuz = Float8<3, 8, 240, 0x80>;
using Float8E5M2 = Float8<2, 15, 57344, 0x7F>;

TW_DEVICE float to_float(float x) { return x; }
TW_DEVICE float to_float(Tf32 x) { return x.value; }
TW_DEVICE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
TW_DEVICE float to_float(Float16 x) { return native::widen_f16(x.bits); }
TW_DEVICE float to_float(Float8E5M2 x) { return native::widen_f16(x.bits << 8); }

/// The fp16 with the same fields, which differs from an e4m3 number by a power of two.
TW_DEVICE float e4m3_as_f16(uint8_t bits) { return native::widen_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7); }

TW_DEVICE float to_float(Float8E4M3Fnuz x) { return x.bits == 0x80 ? not_a_number() : e4m3_as_f16(x.bits) * 128; }

TW_DEVICE float to_float(Float8E4M3 x) {
#ifdef TW_NATIVE_E4M3
  return native::widen_e4m3(x.bits);
#else
  return (x.bits & 0x7F) == 0x7F ? not_a_number() : e4m3_as_f16(x.bits) * 256;
#endif
}

/// Two 16-bit floats in one word, as they lie in memory.
template <class T>
TW_DEVICE uint32_t pack_pair(float low, float high) {
  static_assert(kSame<T, BFloat16> || kSame<T, Float16>);
  return kSame<T, BFloat16> ? native::pack_bf16(low, high) : native::pack_f16(low, high);
}

template <class T>
TW_DEVICE uint8_t float8_bits(float x) {
  constexpr int kDropped = 23 - T::kMantissaBits;
  constexpr uint32_t kSmallestNormal = (128 - T::kBias) << 23;
  if (x != x) return T::kNanBits;
  const float magnitude = abs(x) < T::kLargest ? abs(x) : T::kLargest;
  const auto wide = bit_cast<uint32_t>(magnitude);
  // The sum's last place is worth as much as a subnormal's, so the addition does the rounding.
  const uint8_t subnormal = bit_cast<uint32_t>(magnitude + bit_cast<float>(kSmallestNormal + (kDropped << 23)));
  const uint8_t normal =
      (wide - ((127 - T::kBias) << 23) + (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
  const uint8_t code = wide < kSmallestNormal ? subnormal : normal;
  const bool has_sign = code != 0 || T::kNanBits != 0x80;
  return code | (has_sign ? bit_cast<uint32_t>(x) >> 24 & 0x80 : 0);
}

/// Rounds to nearest even. The 8-bit formats saturate.
template <class T>
TW_DEVICE T from_float(float x) {
  if constexpr (sizeof(T) == 1) {
    return {float8_bits<T>(x)};
  } else if constexpr (sizeof(T) == 2) {
    return {static_cast<uint16_t>(pack_pair<T>(x, 0))};
  } else {
    return T{x};
  }
}

}  // namespace tw
