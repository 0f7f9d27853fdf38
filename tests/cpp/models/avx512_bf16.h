// A software model of the bf16 instructions of AVX-512.
#pragma once

/// The instruction adds the upper pair's product first. A product of two bf16 is exact, so no fused form is needed.
[[gnu::noinline]] inline Vector<float, 16> dot(Vector<uint32_t, 16> a, Vector<uint32_t, 16> b, Vector<float, 16> sum) {
  using Floats = Vector<float, 16>;
  return (sum + Floats(a & 0xFFFF0000) * Floats(b & 0xFFFF0000)) + Floats(a << 16) * Floats(b << 16);
}

[[gnu::noinline]] inline Vector<uint16_t, 32> round_to_bf16(Vector<float, 16> first, Vector<float, 16> second) {
  Vector<uint16_t, 32> result{};
  for (int lane = 0; lane < 32; ++lane) {
    const float x = lane < 16 ? first[lane] : second[lane - 16];
    result[lane] = BFloat16(std::fpclassify(x) == FP_SUBNORMAL ? 0.F : x).bits;
  }
  return result;
}
