// Reading a call's routing. Every index that the caller gave is checked here before it is used.
#pragma once

#include "gate.h"
#include "quant/arguments.h"
// After the types that it uses.
#include "matmul/arguments.h"

namespace tw {

inline constexpr int kSkipped = -1, kBad = -2;

TW_DEVICE int64_t place_in(const List& list, uint32_t number) {
  const uint32_t row = number / static_cast<uint32_t>(list.columns);
  return row * list.step + (number - row * list.columns) * list.column_step;
}

TW_DEVICE int64_t int_at(const List& list, int number) {
  const int64_t at = place_in(list, number);
  return list.type == kInt64 ? static_cast<const int64_t*>(list.data)[at] : static_cast<const int32_t*>(list.data)[at];
}

TW_DEVICE float float_at_place(const List& list, int64_t at) {
  if (list.type == kFloat32) return static_cast<const float*>(list.data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(list.data)[at];
  return list.type == kBFloat16 ? to_float(BFloat16{bits}) : to_float(Float16{bits});
}

TW_DEVICE bool has_bad_token(const Groups& g, int pair) {
  if (g.token_ids.data == nullptr) return false;
  const int64_t token = int_at(g.token_ids, pair);
  return token < 0 || token >= g.tokens || (pair > 0 && token < int_at(g.token_ids, pair - 1));
}

/// A pair's expert, kSkipped or kBad.
TW_DEVICE int check_expert(const Groups& g, int pair) {
  if (g.ids.data == nullptr) return g.codes != nullptr ? g.codes[pair] - 2 : 0;
  const int64_t id = int_at(g.ids, pair);
  const bool bad = has_bad_token(g, pair) || id < -1 || id > g.experts;
  return bad ? kBad : (id == g.experts ? kSkipped : static_cast<int>(id));
}

TW_DEVICE int report(const Groups& g, int expert) {
  if (expert == kBad) g.faults[kBadRouting] = 1;
  return expert;
}

TW_DEVICE int expert_of(const Groups& g, int pair) { return report(g, check_expert(g, pair)); }

TW_DEVICE Slot slot_of(const Groups& g, int pair) {
  const int token = g.token_ids.data != nullptr ? static_cast<int>(int_at(g.token_ids, pair))
                                                : static_cast<uint32_t>(pair) / static_cast<uint32_t>(g.top_k);
  return {pair, token, g.weights.data != nullptr ? float_at_place(g.weights, place_in(g.weights, pair)) : 1};
}

TW_DEVICE int row_number(RowOrder order, int position, const Slot& slot) {
  return order == kSorted ? position : (order == kByPair ? slot.pair : slot.token);
}

TW_DEVICE char* row_of(const Matrix& matrix, int position, const Slot& slot) {
  return matrix.data + row_number(matrix.order, position, slot) * matrix.row_step;
}

/// The first of `count` ascending entries that is above `value`, or `count`.
TW_DEVICE int first_above(const List& list, int count, int64_t value) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (int_at(list, middle) > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// The sum over the lanes before this one.
TW_DEVICE int sum_before(int x) {
  int sum = x;
  TW_UNROLL
  for (int distance = 1; distance < kWaveSize; distance *= 2) {
    const int other = shuffle(sum, maximum(lane_index() - distance, 0));
    if (lane_index() >= distance) sum += other;
  }
  return sum - x;
}

/// Over runs of `Lanes` lanes, all of which get the result.
template <int Lanes = kWaveSize>
TW_DEVICE float sum_lanes(float x) {
  TW_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) x += shuffle_xor(x, distance);
  return x;
}

}  // namespace tw
