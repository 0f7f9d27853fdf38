// Which columns of the weights a tile has, and the right operand for weights of the activations' dtype.
#pragma once

#include "matmul/epilogue.h"
#include "portable/matmul_operands.h"

namespace tw {

/// A column of the weights, and how many exist from there on.
struct WeightColumn {
  int index, available;
};

/// For column `within` of the tile whose results start at `first`. Runs of 8 columns stay together.
template <class C>
TW_DEVICE WeightColumn weight_column(const ProductArguments& a, int first, int within) {
  if constexpr (kPairsColumns<C> && C::kLayout == kConcatenated) {
    constexpr int kHalf = C::kWaveColumns / 2;
    const int gate = first + within / C::kWaveColumns * kHalf + within % kHalf;
    return {gate + within / kHalf % 2 * a.columns, a.columns - gate};
  } else {
    const int index = (kPairsColumns<C> ? 2 : 1) * first + within;
    return {index, a.weights.columns - index};
  }
}

template <class C>
TW_DEVICE auto read_weights(const ProductArguments& a, int expert, int first) {
  const WeightMatrices& w = a.weights;
  const char* matrix = w.data + expert * w.expert_step;
  if constexpr (C::kAlongDepth) {
    return AlongDepth<C, C::kColumns>(w.depth, matrix, [&](int within) -> const char* {
      const WeightColumn column = weight_column<C>(a, first, within);
      return column.available > 0 ? matrix + column.index * w.step : nullptr;
    });
  } else {
    const auto in_order = [](int depth) { return depth; };
    using Reader = AcrossDepth<C, C::kColumns, decltype(in_order)>;
    const WeightColumn column = weight_column<C>(a, first, Reader::own_column());
    return Reader(w.depth, matrix + int64_t{column.index} * Reader::kSize, column.available, w.step, in_order);
  }
}

}  // namespace tw
