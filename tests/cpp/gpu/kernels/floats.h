// Each thread takes one float through every conversion and function.
#include "dialect/dialect.h"

namespace tw {

struct Arguments {
  const float* x;
  uint32_t* narrowed;  ///< [count][7]
  float* widened;      ///< [count][5]: the thread's number as a bit pattern
  float* functions;    ///< [count][18]
};

template <class T>
TW_DEVICE void convert(float x, int pattern, uint32_t& narrowed, float& widened) {
  narrowed = from_float<T>(x).bits;
  widened = to_float(T{static_cast<decltype(T::bits)>(pattern)});
}

TW_KERNEL(floats, 256, 2)(const TW_GRID_CONSTANT Arguments p) {
  const int n = block_index() * 256 + thread_index();
  const float x = p.x[n];
  uint32_t* narrowed = p.narrowed + n * 7;
  float* widened = p.widened + n * 5;
  convert<BFloat16>(x, n, narrowed[0], widened[0]);
  convert<Float16>(x, n, narrowed[1], widened[1]);
  convert<Float8E4M3>(x, n, narrowed[2], widened[2]);
  convert<Float8E4M3Fnuz>(x, n, narrowed[3], widened[3]);
  convert<Float8E5M2>(x, n, narrowed[4], widened[4]);
  narrowed[5] = pack_pair<BFloat16>(x, 1);
  narrowed[6] = pack_pair<Float16>(1, x);

  const float results[] = {
      exp(x),  exp2(x),      log(x),       log2(x),           sin(x),          cos(x),
      tanh(x), erf(x),       pow(x, 1.5F), sqrt(x),           floor(x),        round_even(x),
      abs(x),  fast_exp2(x), fast_tanh(x), fast_divide(3, x), fma(x, x, -1.F), max_number(x, not_a_number())};
  TW_UNROLL
  for (int f = 0; f < 18; ++f) p.functions[n * 18 + f] = results[f];
}

}  // namespace tw
