// The gradients of RMS norms. Each group of threads takes every `parts`-th row and sums the weight's gradient over
// them; a second kernel adds those sums up in a fixed order.
#pragma once

#include "rows/norm.h"

namespace tw {

template <class C>
TW_DEVICE void rms_norm_backward(const NormArguments& a) {
  using A = NormArguments;
  using Values = typename NormRow<C>::Values;
  using Sums = Run<float, C::kRun>;
  const uint32_t part = group_index<C>();
  const auto stored_sums = [&](int column) -> Sums& {
    return *reinterpret_cast<Sums*>(a.part_sums + part * a.rows.shape.width + column);
  };
  Sums weight_sums[C::kItems] = {};
  int parity = 0;
  for (uint32_t first = 0; first < a.rows.shape.rows; first += a.parts, parity ^= 1) {
    const NormRow<C> row(a, first + part);
    Values x[C::kItems], upstream[C::kItems], grad_sum[C::kItems];
    float totals[2] = {};
    for (int tile = 0; tile < row.tiles(); ++tile) {
      row.load(A::kInput, tile, x);
      row.load(A::kGradOut, tile, upstream);
      if constexpr (C::kHasResidual && !C::kTiled) row.load(A::kResidual, tile, grad_sum);
      float squares = 0;
      float dot = 0;
      row.each(tile, [&](int item, int column) {
        const auto factors = row.factors(column);
        TW_UNROLL
        for (int n = 0; n < C::kRun; ++n) {
          squares = fma(x[item][n], x[item][n], squares);
          dot = fma(upstream[item][n] * factors.x[n], x[item][n], dot);
        }
      });
      totals[0] += squares;
      totals[1] += dot;
    }
    sum_across<C::kLanes, 1>(totals, parity);
    const float inverse = row.inverse_rms(totals[0]);
    const float along = -totals[1] * inverse / row.width();
    for (int tile = 0; tile < row.tiles(); ++tile) {
      if constexpr (C::kTiled) {
        row.load(A::kInput, tile, x);
        row.load(A::kGradOut, tile, upstream);
        if constexpr (C::kHasResidual) row.load(A::kResidual, tile, grad_sum);
      }
      row.each(tile, [&](int item, int column) {
        const auto factors = row.factors(column);
        if constexpr (C::kSumsWeight) {
          Sums& sums = weight_sums[item];
          if constexpr (C::kTiled) sums = first == 0 ? Sums{} : stored_sums(column);
          TW_UNROLL
          for (int n = 0; n < C::kRun; ++n) sums.x[n] = fma(upstream[item][n], x[item][n] * inverse, sums.x[n]);
          if constexpr (C::kTiled) stored_sums(column) = sums;
        }
        Values::of([&](int n) {
          const float result = fma(x[item][n] * inverse, along, upstream[item][n] * factors.x[n]) * inverse;
          return C::kHasResidual ? result + grad_sum[item][n] : result;
        }).store(row.at(A::kOut, column));
      });
    }
  }
  if constexpr (C::kSumsWeight && !C::kTiled) {
    NormRow<C>(a, part).each(0, [&](int item, int column) { stored_sums(column) = weight_sums[item]; });
  }
}

template <class C>
TW_DEVICE void finish_weight_gradient(const NormArguments& a) {
  constexpr int kLanes = C::kThreads / kFinishedColumns;
  constexpr int kBatch = 8;
  const int64_t width = a.rows.shape.width;
  const int64_t column = int64_t{block_index()} * kFinishedColumns + thread_index() % kFinishedColumns;
  // A part that has no row has written nothing.
  const uint32_t parts = column < width ? minimum(a.parts, a.rows.shape.rows) : 0;
  float total[1] = {};
  for (uint32_t first = thread_index() / kFinishedColumns; first < parts; first += kBatch * kLanes) {
    float batch = 0;
    TW_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      const uint32_t part = first + n * kLanes;
      batch += part < parts ? a.part_sums[part * width + column] : 0;
    }
    total[0] += batch;
  }
  sum_across<kLanes, kFinishedColumns>(total, 0);
  if (column < width && thread_index() < kFinishedColumns) {
    static_cast<typename C::Weight*>(a.grad_weight)[column] = from_float<typename C::Weight>(total[0]);
  }
}

}  // namespace tw
