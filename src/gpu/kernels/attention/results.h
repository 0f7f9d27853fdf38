// Writes what kernels have summed.
#pragma once

#include "attention/pairs.h"

namespace tw {

template <class T>
TW_DEVICE T round_to(float x) {
  if constexpr (kSame<T, double>) {
    return x;
  } else {
    return from_float<T>(x);
  }
}

/// A row's greatest score, and its sum of weights relative to that.
struct Statistics {
  float maximum;
  float sum;
};

/// Returns the factor for the row's weighted sum of values. With `write`, also stores its statistics.
template <class C>
TW_DEVICE float finish_row(const Arguments& a, int batch, int head, int position, Statistics row, bool write) {
  const auto store = [&](const RowTensor& tensor, float value) {
    if (write && tensor.data != nullptr) *reinterpret_cast<float*>(row_at(tensor, batch, head, position)) = value;
  };
  store(a.max_scores, row.sum != row.sum ? row.sum : row.maximum);
  float weight = a.dropout_gain * (a.value_scale != nullptr ? *a.value_scale : 1);
  if (a.sinks != nullptr) {
    const auto sink = op::load<float, typename C::Sink>(reinterpret_cast<Word>(a.sinks), head * a.sink_step);
    if (sink != -infinity()) {
      const float top = max_number(row.maximum, sink);
      const float shrink = exp(row.maximum - top);
      weight *= shrink;
      row = {top, row.sum * shrink + exp(sink - top)};
    }
  }
  if (a.lse.data != nullptr) {
    const float log_sum = log(row.sum);
    const float lse = row.maximum + log_sum;
    store(a.lse, lse);
    store(a.lse_residual, abs(lse) < infinity() ? row.maximum - lse + log_sum : 0);
  }
  return row.sum == 0 ? 0 : weight / row.sum;
}

/// Stores one of a lane's rows, from column `first` on, times a factor. A factor of zero gives zeros whatever the row
/// holds. With Aligned, the row and its width are multiples of 16 bytes.
template <class T, bool Aligned, int Tiles>
TW_DEVICE void store_row(void* row, int width, int first, const Tile (&tiles)[Tiles], int slot, float factor) {
  TW_UNROLL
  for (int n = 0; n < Tiles; ++n) {
    TW_UNROLL
    for (int column_slot = 0; column_slot < kLaneColumns; column_slot += 2) {
      const int e = tile_element(slot, column_slot);
      const int column = first + n * kTileSize + tile_column(e);
      const float low = factor == 0 ? 0 : tiles[n].x[e] * factor;
      const float high = factor == 0 ? 0 : tiles[n].x[e + 1] * factor;
      T* to = static_cast<T*>(row) + column;
      if (column >= width) continue;
      if constexpr (Aligned && sizeof(T) == 2) {
        *reinterpret_cast<uint32_t*>(to) = pack_pair<T>(low, high);
      } else if constexpr (Aligned) {
        *reinterpret_cast<Run<float, 2>*>(to) = {{low, high}};
      } else {
        to[0] = from_float<T>(low);
        if (column + 1 < width) to[1] = from_float<T>(high);
      }
    }
  }
}

}  // namespace tw
