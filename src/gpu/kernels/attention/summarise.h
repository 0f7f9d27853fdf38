// The kernel that reduces a mask's row terms and column terms to their extremes in each tile. One wave takes a tile.
#pragma once

#include "attention/pairs.h"
#include "attention/tile_set.h"

namespace tw {

/// Makes a float's bits order as its value does, with NaN at the ends. It is its own inverse.
TW_DEVICE Word ordered(Word word, char type) {
  return type == 'i' || word >= 0 ? word : word ^ (type == 'f' ? 0x7FFFFFFF : 0x7FFFFFFFFFFFFFFF);
}

template <int Count, class Evaluate>
TW_DEVICE void summarise_tile(int elements, const char* types, Word* summary, Evaluate terms_of) {
  Terms<Count> low;
  Terms<Count> high;
  for (int first = 0; first < elements; first += kWaveSize) {
    Terms<Count> terms;
    terms_of(minimum(first + lane_index(), elements - 1), terms.x);
    TW_UNROLL
    for (int t = 0; t < Count; ++t) {
      const Word key = ordered(terms.x[t], types[t]);
      low.x[t] = first == 0 ? key : minimum(low.x[t], key);
      high.x[t] = first == 0 ? key : maximum(high.x[t], key);
    }
  }
  TW_UNROLL
  for (int t = 0; t < Count; ++t) {
    TW_UNROLL
    for (int lanes = 1; lanes < kWaveSize; lanes *= 2) {
      low.x[t] = minimum(low.x[t], shuffle_xor(low.x[t], lanes));
      high.x[t] = maximum(high.x[t], shuffle_xor(high.x[t], lanes));
    }
    if (lane_index() == 0) {
      summary[2 * t] = ordered(low.x[t], types[t]);
      summary[2 * t + 1] = ordered(high.x[t], types[t]);
    }
  }
}

template <class C>
TW_DEVICE void summarise_mask(const Arguments& a) {
  using Mask = typename C::Mask;
  constexpr int kHeads = C::kBlockHeads;
  const int row_tiles = a.rows.slots * (Mask::kRowsUseHead ? a.query_heads / kHeads : 1);
  const bool of_rows = block_index() < row_tiles;
  int group = of_rows ? block_index() : block_index() - row_tiles;
  const int index = take_digit(group, of_rows ? a.rows.slots : a.columns.slots);
  const Slot slot =
      of_rows ? Slot(a.rows, a.query_offsets, a.sequences, index) : Slot(a.columns, a.key_offsets, a.sequences, index);
  const Sequence sequence(a, slot.sequence);
  Inputs in = sequence.inputs(0);
  if (of_rows) {
    const RowBlock<kHeads> block(sequence, group * kHeads, slot.tile, a.rows.tile);
    if (block.rows <= 0) return;
    summarise_tile<Mask::kRowTerms>(block.rows, Mask::row_types(), Summaries<Mask>::of_rows(a, block.first_head, index),
                                    [&](int row, Word* terms) {
                                      in.head = block.head(row);
                                      in.row = block.position(row);
                                      Mask::rows(in, a.mask_words, nullptr, nullptr, terms);
                                    });
  } else {
    const int first = slot.tile * a.columns.tile;
    if (first < 0 || first >= sequence.key_length) return;
    in.head = group;
    summarise_tile<Mask::kColumnTerms>(minimum(a.columns.tile, sequence.key_length - first), Mask::column_types(),
                                       Summaries<Mask>::of_columns(a, group, index), [&](int key, Word* terms) {
                                         in.column = first + key;
                                         Mask::columns(in, a.mask_words, nullptr, nullptr, terms);
                                       });
  }
}

}  // namespace tw
