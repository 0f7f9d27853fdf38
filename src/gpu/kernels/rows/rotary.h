// Rotary, of the query and the key in one launch. A thread turns C::kItems runs of C::kRun pairs.
#pragma once

#include "rows/access.h"

namespace tw {

template <class C>
TW_DEVICE void turn_rows(const RowSet<RotaryArguments::kOperands>& set, uint32_t block, int64_t rest, float sign) {
  using A = RotaryArguments;
  using T = typename C::Element;
  using Angle = typename C::Angle;
  // Interleaved pairs travel as one run of twice the length.
  constexpr int kLength = C::kInterleaved ? 2 * C::kRun : C::kRun;
  using Values = Packed<T, kLength>;
  const TilePlace<C::kRun, C::kItems> place(set.shape, block);
  if (place.row >= set.shape.rows) return;
  const RowStarts<A::kOperands> row(set, place.row);
  const auto at = [&](int operand, int item) -> Run<T, kLength>& {
    return row.template at<T, kLength>(operand, place.column(item) * (kLength / C::kRun));
  };

  Values firsts[C::kItems], seconds[C::kItems];
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    if (place.column(item) >= set.shape.width) break;
    firsts[item].load(at(A::kFirst, item));
    if constexpr (!C::kInterleaved) seconds[item].load(at(A::kSecond, item));
  }
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    if (place.column(item) >= set.shape.width) break;
    const auto table = [&](int operand) {
      Packed<Angle, C::kRun> angles;
      angles.load(row.template at<Angle, C::kRun>(operand, place.column(item)));
      return angles;
    };
    const auto cos = table(A::kCos);
    const auto sin = table(A::kSin);
    const auto second_cos = C::kFullTables ? table(A::kSecondCos) : cos;
    const auto second_sin = C::kFullTables ? table(A::kSecondSin) : sin;
    // In the order of memory.
    float turned[2 * C::kRun];
    TW_UNROLL
    for (int n = 0; n < C::kRun; ++n) {
      const float first = firsts[item][C::kInterleaved ? 2 * n : n];
      const float second = C::kInterleaved ? firsts[item][2 * n + 1] : seconds[item][n];
      turned[C::kInterleaved ? 2 * n : n] = fma(first, cos[n], -(second * sin[n] * sign));
      turned[C::kInterleaved ? 2 * n + 1 : C::kRun + n] = fma(second, second_cos[n], first * second_sin[n] * sign);
    }
    Values::of([&](int n) { return turned[n]; }).store(at(A::kOutFirst, item));
    if constexpr (!C::kInterleaved)
      Values::of([&](int n) { return turned[C::kRun + n]; }).store(at(A::kOutSecond, item));
  }

  if constexpr (C::kRestRun > 0) {
    const int64_t step = int64_t{C::kRestRun} << set.shape.lane_bits;
    for (int64_t column = place.tile * step + place.lane * C::kRestRun; column < rest;
         column += set.shape.tiles * step) {
      Packed<T, C::kRestRun> run;
      run.load(row.template at<T, C::kRestRun>(A::kRest, column));
      run.store(row.template at<T, C::kRestRun>(A::kOutRest, column));
    }
  }
}

template <class C>
TW_DEVICE void rotary(const RotaryArguments& a) {
  const uint32_t block = block_index();
  if (block < a.query_blocks) {
    turn_rows<C>(a.query, block, a.query_rest, a.sign);
  } else {
    turn_rows<C>(a.key, block - a.query_blocks, a.key_rest, a.sign);
  }
}

}  // namespace tw
