// Rounding to the 8-bit floats.
#pragma once

#include "core/scalar.h"

namespace tilewright {

/// To the nearest, ties to even. A magnitude too large, infinity included, gives the largest finite one.
template <DType Flavour>
Float8<Flavour> saturate_to(float value) {
  constexpr bool kWide = Flavour == DType::Float8E5M2;
  constexpr bool kOneZero = Flavour == DType::Float8E4M3Fnuz;
  constexpr uint32_t kFraction = kWide ? 2 : 3;
  constexpr uint32_t kBias = kWide ? 15 : (kOneZero ? 8 : 7);
  constexpr uint32_t kDropped = 23 - kFraction;
  constexpr float kLargest = kWide ? 57344 : (kOneZero ? 240 : 448);
  constexpr auto kLeastNormal = std::bit_cast<float>((128 - kBias) << 23);
  // Its last place is worth the least subnormal, so adding it does the rounding.
  constexpr auto kSubnormalRounder = std::bit_cast<float>((128 - kBias + kDropped) << 23);

  if (std::isnan(value)) return {static_cast<uint8_t>(kOneZero ? 0x80 : 0x7F)};
  const float magnitude = std::min(std::abs(value), kLargest);
  const auto wide = std::bit_cast<uint32_t>(magnitude);
  const uint32_t narrow =
      magnitude < kLeastNormal
          ? std::bit_cast<uint32_t>(magnitude + kSubnormalRounder) & 0x7F
          : (wide - ((127 - kBias) << 23) + (1U << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
  const uint32_t sign = kOneZero && narrow == 0 ? 0 : std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  return {static_cast<uint8_t>(narrow | sign)};
}

}  // namespace tilewright
