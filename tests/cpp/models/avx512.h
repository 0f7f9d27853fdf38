// A software model of AVX-512, so that those kernels' logic and rounding are tested on any CPU.
#pragma once

constexpr int kVectorBytes = 64;
constexpr int kPanelVectors = 4;
constexpr int kAccumulators = 16;

[[gnu::noinline]] inline Vector<float, 16> multiply_add(Vector<float, 16> a, Vector<float, 16> b, Vector<float, 16> c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}
