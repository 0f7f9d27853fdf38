// The row scales of quantised weights and activations, which multiply a strip's sums before its epilogue.
#pragma once

#include "matmul/epilogue.h"
#include "quant/access.h"

namespace tw {

template <class C, int N>
TW_DEVICE void scale_strip(const ProductArguments& a, const Strip& strip, Tile (&sums)[N]) {
  if (strip.rows <= 0) return;
  float of_rows[kLaneRows];
  TW_UNROLL
  for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = minimum(tile_row(slot), strip.rows - 1);
    of_rows[slot] = a.input_scales.data != nullptr
                        ? *reinterpret_cast<const float*>(row_of(a.input_scales, strip.first + row, strip.slots[row]))
                        : 1;
  }
  TW_UNROLL
  for (int n = 0; n < N; ++n) {
    TW_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) {
      const int within = n * kTileSize + tile_column(tile_element(0, c));
      constexpr int kHalf = N * kTileSize / 2;
      const int column = kPairsColumns<C> && C::kLayout == kConcatenated
                             ? strip.column + within % kHalf + within / kHalf * a.columns
                             : (kPairsColumns<C> ? 2 : 1) * strip.column + within;
      const Strided& scales = a.format.row_scales;
      const float scale = scales.data != nullptr
                              ? element_of<const float>(scales, strip.expert, minimum(column, a.weights.columns - 1), 0)
                              : 1;
      TW_UNROLL
      for (int slot = 0; slot < kLaneRows; ++slot) sums[n].x[tile_element(slot, c)] *= scale * of_rows[slot];
    }
  }
}

}  // namespace tw
