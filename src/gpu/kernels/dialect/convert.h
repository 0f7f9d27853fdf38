// Widens 8-bit floats, two at a time where an instruction does that.
#pragma once

#include "dialect/floats.h"

namespace tw {

/// From words, as the compiler would take a run of bytes apart and put it together again.
template <class T, class From, int Count>
TW_DEVICE Words<Count * sizeof(T)> widen_words(const Words<Count>& words) {
  static_assert(sizeof(From) == 1);
  Words<Count * sizeof(T)> result;
  TW_UNROLL
  for (int n = 0; n < 2 * Count; ++n) {
    const auto bytes = static_cast<uint16_t>(words.x[n / 2] >> n % 2 * 16);
    float low = to_float(From{static_cast<uint8_t>(bytes)});
    float high = to_float(From{static_cast<uint8_t>(bytes >> 8)});
#ifdef TW_NATIVE_E4M3
    if constexpr (kSame<From, Float8E4M3>) {
      const uint32_t halves = native::widen_e4m3_pair(bytes);
      if constexpr (kSame<T, Float16>) {
        result.x[n] = halves;
        continue;
      }
      low = native::widen_f16(halves);
      high = native::widen_f16(halves >> 16);
    }
#endif
    if constexpr (sizeof(T) == 2) {
      result.x[n] = pack_pair<T>(low, high);
    } else {
      result.x[2 * n] = bit_cast<uint32_t>(low);
      result.x[2 * n + 1] = bit_cast<uint32_t>(high);
    }
  }
  return result;
}

}  // namespace tw
