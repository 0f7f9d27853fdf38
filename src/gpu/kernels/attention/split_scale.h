// Writes a float as a power of two times the sum of two fp16.
#pragma once

#include "expression.h"

namespace tw {

/// Brings the greatest of some magnitudes to between 2^14 and 2^15. Those within 2^-17 of it then keep 22 bits.
struct SplitScale {
  float scale;
  float inverse;

  TW_DEVICE explicit SplitScale(float greatest) {
    const uint32_t exponent = maximum(bit_cast<uint32_t>(greatest) & 0x7F800000U, 15U << 23) - (14U << 23);
    scale = bit_cast<float>(exponent);
    inverse = bit_cast<float>((254U << 23) - exponent);
  }

  /// Of two neighbours.
  TW_DEVICE void apply(const float* x, uint32_t& high, uint32_t& low) const {
    const float first = x[0] * inverse;
    const float second = x[1] * inverse;
    high = pack_pair<Float16>(first, second);
    low = pack_pair<Float16>(first - native::widen_f16(high), second - native::widen_f16(high >> 16));
  }
};

}  // namespace tw
