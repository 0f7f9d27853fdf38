// From codes back to floats. A thread takes C::kItems runs, a block apart, and loads them all before it decodes.
#pragma once

#include "quant/access.h"

namespace tw {

template <class C>
TW_DEVICE void dequantize(const DequantizeArguments& a) {
  using Code = typename C::Code;
  using T = typename C::Element;
  constexpr int kPerByte = kCodesPerByte<Code>;
  const uint32_t runs = ceil_div(a.shape.depth, kCodeRun);
  const uint32_t shares = ceil_div<uint32_t>(runs, C::kItems);
  const uint64_t thread = uint64_t{static_cast<uint32_t>(block_index())} * kQuantThreads + thread_index();
  const uint64_t number = thread >> 32 == 0 ? static_cast<uint32_t>(thread) / shares : thread / shares;
  if (number >= a.shape.all_rows) return;
  const RowPlace place(a.shape, static_cast<uint32_t>(number));
  const auto first_of = [&](int item) { return static_cast<int>(thread - number * shares + item * shares) * kCodeRun; };
  const uint32_t block = place.row / a.format.block_rows;
  const Strided& row_scales = a.format.row_scales;
  const float factor = row_scales.data != nullptr ? element_of<const float>(row_scales, place.matrix, place.row, 0) : 1;

  CodeWords<Code> codes[C::kItems];
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    const int first = first_of(item);
    if (first >= a.shape.depth) break;
    codes[item] =
        place.load<C, uint8_t, CodeWords<Code>>(a.codes, first / kPerByte, (a.shape.depth - first) / kPerByte);
  }
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    const int first = first_of(item);
    if (first >= a.shape.depth) break;
    float scale = 1;
    float offset = -0.F;
    const auto value = [&](int n) {
      if constexpr (!kSame<typename C::Scale, void>) {
        if (n == 0 || !C::kAligned) {
          using Scale = const typename C::Scale;
          const uint32_t group = minimum<uint32_t>(first + n, a.shape.depth - 1) / a.shape.group;
          scale = to_float(element_of<Scale>(a.format.scales, place.matrix, block, group));
          if constexpr (C::kHasOffsets)
            offset = to_float(element_of<Scale>(a.format.offsets, place.matrix, block, group));
        }
      }
      const int bit = n / 2 * 16 / kPerByte;
      const uint32_t bits = codes[item].x[bit / 32] >> bit % 32 & (0xFFFF >> (kPerByte - 1) * 8);
      return fma(code_values<Code>(bits).x[n % 2] * kCodeUnit<Code>, scale, offset) * factor;
    };
    CodeFloats values;
    TW_UNROLL
    for (int n = 0; n < kCodeRun; ++n) values.x[n] = value(n);
    place.store<C, T>(a.out, first, a.shape.depth - first, StoredFloats<T>::of([&](int n) { return values.x[n]; }));
  }
}

}  // namespace tw
