#pragma once

constexpr int kVectorBytes = 16;
// Four pipes with a latency of four need 16 sums in flight.
constexpr int kPanelVectors = 4;
constexpr int kAccumulators = 16;

TILEWRIGHT_INLINE Vector<float, 4> multiply_add(Vector<float, 4> a, Vector<float, 4> b, Vector<float, 4> c) {
  return vfmaq_f32(c, a, b);
}

TILEWRIGHT_INLINE Vector<uint32_t, 4> widen(Vector<uint16_t, 4> x) { return vmovl_u16(x); }

TILEWRIGHT_INLINE Vector<int16_t, 4> widen(Vector<int8_t, 4> x) {
  return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(__builtin_bit_cast(int32_t, x)))));
}

TILEWRIGHT_INLINE Vector<float, 4> from_float16(Vector<uint16_t, 4> x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
TILEWRIGHT_INLINE Vector<uint16_t, 4> to_float16(Vector<float, 4> x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
TILEWRIGHT_INLINE Vector<float, 4> square_root(Vector<float, 4> x) { return vsqrtq_f32(x); }
