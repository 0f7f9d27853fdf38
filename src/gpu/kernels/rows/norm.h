// RMS norms. C::kLanes threads share a row and keep it in registers, C::kItems runs each. A row that is too long for
// that (C::kTiled) is read twice, a tile at a time.
#pragma once

#include "rows/access.h"

namespace tw {

/// Sums each value over groups of Lanes threads that lie Stride apart. The whole block must call it; calls that follow
/// each other take turns with `parity`.
template <int Lanes, int Stride, int Count>
TW_DEVICE void sum_across(float (&values)[Count], int parity) {
  constexpr int kSpan = Lanes * Stride;
  TW_UNROLL
  for (int bits = (kSpan < kWaveSize ? kSpan : kWaveSize) / 2; bits >= Stride; bits /= 2) {
    TW_UNROLL
    for (int n = 0; n < Count; ++n) values[n] += shuffle_xor(values[n], bits);
  }
  if constexpr (kSpan > kWaveSize) {
    constexpr int kWaves = kSpan / kWaveSize;
    auto* shared = reinterpret_cast<Run<float, Count>*>(shared_memory()) + thread_index() % Stride;
    const auto slot = [&](int wave) -> float* { return shared[(2 * wave + parity) * Stride].x; };
    TW_UNROLL
    for (int n = 0; n < Count; ++n) {
      if (lane_index() < Stride) slot(thread_index() / kWaveSize)[n] = values[n];
      values[n] = 0;
    }
    sync_block();
    TW_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      TW_UNROLL
      for (int n = 0; n < Count; ++n) values[n] += slot(thread_index() / kSpan * kWaves + wave)[n];
    }
  }
}

/// One thread's share of a row.
template <class C>
struct NormRow {
  using T = typename C::Element;
  using Values = Packed<T, C::kRun>;
  static constexpr int kTile = C::kLanes * C::kItems * C::kRun;

  /// A row past the last has no columns, but its threads still take part in sums.
  TW_DEVICE NormRow(const NormArguments& arguments, uint32_t row)
      : a(arguments), starts(a.rows, row < a.rows.shape.rows ? row : 0), end(row < a.rows.shape.rows ? width() : 0) {}

  TW_DEVICE int width() const { return static_cast<int>(a.rows.shape.width); }
  TW_DEVICE int tiles() const { return C::kTiled ? ceil_div(width(), kTile) : 1; }
  TW_DEVICE float inverse_rms(float squares) const { return 1 / sqrt(squares / width() + a.eps); }
  TW_DEVICE Run<T, C::kRun>& at(int operand, int column) const {
    return starts.template at<T, C::kRun>(operand, column);
  }

  /// Calls `body(item, column)` for this thread's runs of a tile.
  template <class Body>
  TW_DEVICE void each(int tile, Body body) const {
    TW_UNROLL
    for (int item = 0; item < C::kItems; ++item) {
      const int column = tile * kTile + (item * C::kLanes + thread_index() % C::kLanes) * C::kRun;
      if (column < end) body(item, column);
    }
  }

  TW_DEVICE void load(int operand, int tile, Values* to) const {
    each(tile, [&](int item, int column) { to[item].load(at(operand, column)); });
  }

  TW_DEVICE Run<float, C::kRun> factors(int column) const {
    using Weight = typename C::Weight;
    Packed<Weight, C::kRun> weight;
    if constexpr (C::kHasWeight) {
      weight.load(*reinterpret_cast<const Run<Weight, C::kRun>*>(a.weight.data + column * a.weight.element_step));
    }
    Run<float, C::kRun> result;
    TW_UNROLL
    for (int n = 0; n < C::kRun; ++n) result.x[n] = weight[n] + a.offset;
    return result;
  }

  const NormArguments& a;
  RowStarts<NormArguments::kOperands> starts;
  int end;
};

template <class C>
TW_DEVICE uint32_t group_index() {
  return static_cast<uint32_t>(block_index()) * (C::kThreads / C::kLanes) + thread_index() / C::kLanes;
}

template <class C>
TW_DEVICE void rms_norm(const NormArguments& a) {
  using A = NormArguments;
  using Values = typename NormRow<C>::Values;
  const NormRow<C> row(a, group_index<C>());
  Values x[C::kItems], residual[C::kItems];
  float squares[1] = {};
  for (int tile = 0; tile < row.tiles(); ++tile) {
    row.load(A::kInput, tile, x);
    if constexpr (C::kHasResidual) row.load(A::kResidual, tile, residual);
    float part = 0;
    row.each(tile, [&](int item, int column) {
      if constexpr (C::kHasResidual) {
        x[item] = Values::of([&](int n) { return x[item][n] + residual[item][n]; });
        x[item].store(row.at(A::kSum, column));
      }
      TW_UNROLL
      for (int n = 0; n < C::kRun; ++n) part = fma(x[item][n], x[item][n], part);
    });
    squares[0] += part;
  }
  sum_across<C::kLanes, 1>(squares, 0);
  const float inverse = row.inverse_rms(squares[0]);
  if (C::kKeepsInverse && row.end > 0 && thread_index() % C::kLanes == 0) {
    *reinterpret_cast<float*>(row.starts.starts[A::kInverseRms]) = inverse;
  }
  for (int tile = 0; tile < row.tiles(); ++tile) {
    if constexpr (C::kTiled) row.load(C::kHasResidual ? A::kSum : A::kInput, tile, x);
    row.each(tile, [&](int item, int column) {
      const auto factors = row.factors(column);
      Values::of([&](int n) { return x[item][n] * inverse * factors.x[n]; }).store(row.at(A::kOut, column));
    });
  }
}

}  // namespace tw
