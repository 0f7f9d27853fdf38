// What bf16_products.h needs, on top of avx512.h.
#pragma once

/// Each 32-bit lane of a and b holds two bf16 values; both products are added to that lane of `sum`.
TILEWRIGHT_INLINE Vector<float, 16> dot(Vector<uint32_t, 16> a, Vector<uint32_t, 16> b, Vector<float, 16> sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

TILEWRIGHT_INLINE Vector<uint16_t, 32> round_to_bf16(Vector<float, 16> first, Vector<float, 16> second) {
  return Vector<uint16_t, 32>(_mm512_cvtne2ps_pbh(second, first));
}
