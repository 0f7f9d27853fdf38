#pragma once

constexpr int kVectorBytes = 64;
constexpr int kPanelVectors = 4;
constexpr int kAccumulators = 16;

TILEWRIGHT_INLINE Vector<float, 16> multiply_add(Vector<float, 16> a, Vector<float, 16> b, Vector<float, 16> c) {
  return _mm512_fmadd_ps(a, b, c);
}

// The zero-masking forms, since GCC 12 warns about the undefined operand inside the plain ones.
TILEWRIGHT_INLINE Vector<uint32_t, 16> widen(Vector<uint16_t, 16> x) {
  return Vector<uint32_t, 16>(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
}

TILEWRIGHT_INLINE Vector<int16_t, 16> widen(Vector<int8_t, 16> x) {
  return Vector<int16_t, 16>(_mm256_cvtepi8_epi16(__m128i(x)));
}

TILEWRIGHT_INLINE Vector<float, 16> from_float16(Vector<uint16_t, 16> x) {
  return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x));
}

TILEWRIGHT_INLINE Vector<uint16_t, 16> to_float16(Vector<float, 16> x) {
  return Vector<uint16_t, 16>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}

template <class V>
  requires(sizeof(V) == 64)
TILEWRIGHT_INLINE V in_register(V x) {
  asm("" : "+v"(x));
  return x;
}

TILEWRIGHT_INLINE Vector<float, 16> square_root(Vector<float, 16> x) { return _mm512_maskz_sqrt_ps(0xFFFF, x); }

TILEWRIGHT_INLINE Vector<float, 16> minimum(Vector<float, 16> a, Vector<float, 16> b) {
  return _mm512_maskz_min_ps(0xFFFF, a, b);
}

TILEWRIGHT_INLINE Vector<float, 16> maximum(Vector<float, 16> a, Vector<float, 16> b) {
  return _mm512_maskz_max_ps(0xFFFF, a, b);
}
