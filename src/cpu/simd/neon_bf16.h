// What bf16_products.h needs, on top of neon.h.
//
// The intrinsics would need a target that names an architecture, into which code built for a later one cannot inline.
#pragma once

/// Each 32-bit lane of a and b holds two bf16 values; both products are added to that lane of `sum`.
TILEWRIGHT_INLINE Vector<float, 4> dot(Vector<uint32_t, 4> a, Vector<uint32_t, 4> b, Vector<float, 4> sum) {
  asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

TILEWRIGHT_INLINE Vector<uint16_t, 8> round_to_bf16(Vector<float, 4> first, Vector<float, 4> second) {
  Vector<uint16_t, 8> both;
  asm(".arch_extension bf16\n\tbfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(both) : "w"(first), "w"(second));
  return both;
}
