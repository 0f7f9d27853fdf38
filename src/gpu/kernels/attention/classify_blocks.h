// Finds the state of each block from the mask's bounds, and evaluates pairs only while a block is still open.
#pragma once

#include "attention/pairs.h"
#include "attention/tile_set.h"
// After the arguments on which it builds.
#include "attention/block_arguments.h"

namespace tw {

/// The whole wave evaluates one block, with lanes along its keys, until it has seen both kinds of pair.
template <class Mask>
TW_DEVICE BlockState evaluate_block(const Arguments& a, Inputs in, int row, int column) {
  constexpr int kRowsPerVote = 16;
  const int first_row = row * a.rows.tile;
  const int first_key = column * a.columns.tile;
  const int rows = minimum(a.rows.tile, in.query_length - first_row);
  const int keys = minimum(a.columns.tile, in.key_length - first_key);
  bool visible = false;
  bool hidden = false;
  for (int key = 0; key < keys; key += kWaveSize) {
    Terms<Mask::kColumnTerms> column_terms;
    in.column = first_key + minimum(key + lane_index(), keys - 1);
    Mask::columns(in, a.mask_words, nullptr, nullptr, column_terms.x);
    for (int begin = 0; begin < rows; begin += kRowsPerVote) {
      bool faulted = false;
      for (int n = begin; n < minimum(begin + kRowsPerVote, rows); ++n) {
        Terms<Mask::kRowTerms> row_terms;
        Word results[2];
        in.row = first_row + n;
        Mask::rows(in, a.mask_words, nullptr, nullptr, row_terms.x);
        Mask::pairs({}, a.mask_words, row_terms.x, column_terms.x, results);
        visible |= results[0] != 0;
        hidden |= results[0] == 0;
        if constexpr (Mask::kChecked) faulted |= results[1] != 0;
      }
      if (faulted) a.faults[kBadMaskIndex] = 1;
      visible = ballot(visible) != 0;
      hidden = ballot(hidden) != 0;
      if (visible && hidden) return kPartialBlock;
    }
  }
  return visible ? kFullBlock : kHiddenBlock;
}

/// One wave takes some consecutive blocks of a row, a lane for each.
template <class C>
TW_DEVICE void classify_blocks(const ClassifyArguments& arguments) {
  using Mask = typename C::Mask;
  const Arguments& a = arguments.attention;
  const int rows = a.rows.slots_per_sequence;
  const int columns = a.columns.slots_per_sequence;
  int number = block_index();
  const int first = take_digit(number, ceil_div(columns, arguments.columns_per_wave)) * arguments.columns_per_wave;
  const int row = take_digit(number, rows);
  const int head = take_digit(number, a.query_heads);
  const Sequence sequence(a, number);
  const int column = first + lane_index();
  const bool exists = lane_index() < arguments.columns_per_wave && column < columns;

  const Verdict verdict = judge<Mask, 1>(a, sequence, head, row, exists ? column : first);
  BlockState state = verdict.all_visible ? kFullBlock : kHiddenBlock;
  Inputs in = sequence.inputs(0);
  in.head = head;
  for (uint64_t open = ballot(exists && verdict.may_be_visible && !verdict.all_visible); open != 0; open &= open - 1) {
    const int lane = count_trailing_zeros(open);
    const BlockState found = evaluate_block<Mask>(a, in, row, first + lane);
    if (lane == lane_index()) state = found;
  }
  if (!exists) return;
  for (int64_t b = sequence.index; b < arguments.batches; b += a.sequences) {
    for (int64_t h = head; h < arguments.heads; h += a.query_heads) {
      arguments.states[((b * arguments.heads + h) * rows + row) * columns + column] = state;
    }
  }
}

}  // namespace tw
