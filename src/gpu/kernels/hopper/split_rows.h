// The kernel that splits fp32 queries, keys, values and upstream gradients into fp16 parts. A block takes one tile.
// Where parts cannot stand for a row, it marks the head as irregular, and the portable kernels take that head.
#pragma once

#include "attention/pairs.h"
#include "attention/split_scale.h"
#include "attention/work.h"

namespace tw {

/// kRowThreads threads share a row. Returns whether it is regular.
template <int Width, bool Aligned>
TW_DEVICE bool split_row(const RowTensor& tensor, const char* row, const SplitTensor& to, int64_t number) {
  constexpr int kRuns = Width / 4 / kRowThreads;
  const int part = thread_index() % kRowThreads;
  Run<float, 4> runs[kRuns] = {};
  uint32_t greatest_bits = 0;
  TW_UNROLL
  for (int n = 0; n < 4 * kRuns; ++n) {
    const int column = (n / 4 * kRowThreads + part) * 4 + n % 4;
    if (column < tensor.width && !Aligned) {
      runs[n / 4].x[n % 4] = *reinterpret_cast<const float*>(row + column * tensor.element_step);
    } else if (column < tensor.width && n % 4 == 0) {
      runs[n / 4] = *reinterpret_cast<const Run<float, 4>*>(row + column * sizeof(float));
    }
    // As an integer, NaN is greatest.
    greatest_bits = maximum(greatest_bits, bit_cast<uint32_t>(runs[n / 4].x[n % 4]) & 0x7FFFFFFFU);
  }
  TW_UNROLL
  for (int lanes = 1; lanes < kRowThreads; lanes *= 2)
    greatest_bits = maximum(greatest_bits, shuffle_xor(greatest_bits, lanes));
  const auto greatest = bit_cast<float>(greatest_bits);
  const SplitScale split(greatest);

  // A few elements that lose bits are too small to matter. If one in 16 does, they may be all that a product sees.
  int margin = 0;
  auto* parts = static_cast<Words<2>*>(to.parts) + number * (Width / 2) + part;
  TW_UNROLL
  for (int n = 0; n < kRuns; ++n) {
    Words<2> high;
    Words<2> low;
    split.apply(runs[n].x, high.x[0], low.x[0]);
    split.apply(runs[n].x + 2, high.x[1], low.x[1]);
    parts[n * kRowThreads] = high;
    parts[n * kRowThreads + Width / 4] = low;
    TW_UNROLL
    for (int e = 0; e < 4; ++e) margin += runs[n].x[e] == 0 ? 0 : (abs(runs[n].x[e]) < greatest * 0x1p-18F ? -15 : 1);
  }
  TW_UNROLL
  for (int lanes = 1; lanes < kRowThreads; lanes *= 2) margin += shuffle_xor(margin, lanes);
  if (part == 0) to.scales[number] = split.scale;
  return greatest == 0 || (margin > 0 && greatest > 0x1p-60F && greatest < 0x1p60F);
}

template <class C>
TW_DEVICE void hopper_split_rows(const HopperArguments& h) {
  const Arguments& a = h.attention;
  const int query_tiles = a.rows.slots * a.query_heads;
  const bool of_queries = block_index() < query_tiles;
  int head = of_queries ? block_index() : block_index() - query_tiles;
  const Slot slot = of_queries ? Slot(a.rows, a.query_offsets, a.sequences, take_digit(head, a.rows.slots))
                               : Slot(a.columns, a.key_offsets, a.sequences, take_digit(head, a.columns.slots));
  const Sequence sequence(a, slot.sequence);
  const int tile_rows = of_queries ? a.rows.tile : a.columns.tile;
  const Place place = of_queries ? Place::of_queries(a, sequence, head, slot.tile * tile_rows)
                                 : Place::of_keys(a, sequence, head, slot.tile * tile_rows);
  const int rows = slot.tile < 0 ? 0 : minimum(tile_rows, place.count);
  bool regular = true;
  for (int first = 0; first < rows; first += kHelperThreads / kRowThreads) {
    // Spare threads repeat the last row, as every lane must take part in the shuffles.
    const int row = minimum(first + thread_index() / kRowThreads, rows - 1);
    const auto split = [&](auto width, auto aligned, const RowTensor& tensor, const SplitTensor& to) {
      regular &= split_row<width.kValue, aligned.kValue>(tensor, row_at(tensor, place.batch, head, place.row + row), to,
                                                         place.number + row);
    };
    if (of_queries) {
      split(Size<C::kHeadSize>{}, Flag<C::kAlignedQueries>{}, a.query, h.split_query);
      if (a.grad_out.data != nullptr)
        split(Size<C::kValueSize>{}, Flag<C::kAlignedQueries>{}, a.grad_out, h.split_grad_out);
    } else {
      split(Size<C::kHeadSize>{}, Flag<C::kAlignedKeys>{}, a.key, h.split_key);
      split(Size<C::kValueSize>{}, Flag<C::kAlignedValues>{}, a.value, h.split_value);
    }
  }
  if (!regular) irregular(a, sequence.index, of_queries ? head / (a.query_heads / a.key_heads) : head) = 1;
}

}  // namespace tw
