// Turns lists of blocks into a table. One wave takes a row. A bad count or column is reported and left out.
#pragma once

#include "attention/sequence.h"
// After the arguments on which it builds.
#include "attention/block_arguments.h"

namespace tw {

TW_DEVICE int64_t integer_at(const char* address, int32_t wide) { return entry({address, 0, 0, wide}, 0); }

template <class C>
TW_DEVICE void tabulate_blocks(const TabulateArguments& a) {
  int batch = block_index();
  const int row = take_digit(batch, a.rows);
  const int head = take_digit(batch, a.heads);
  uint8_t* states = a.states + int64_t{block_index()} * a.columns;
  for (int column = lane_index(); column < a.columns; column += kWaveSize) states[column] = kHiddenBlock;

  int first = a.columns;
  int end = 0;
  const auto enter = [&](const BlockListArguments& list, BlockState state) {
    sync_block();
    const int64_t count = integer_at(row_at(list.counts, batch, head, row), list.wide_counts);
    bool good = count >= 0 && count <= list.width;
    const char* indices = row_at(list.indices, batch, head, row);
    for (int64_t n = lane_index(), listed = good ? count : 0; n < listed; n += kWaveSize) {
      const int64_t column = integer_at(indices + n * list.indices.element_step, list.wide_indices);
      good &= column >= 0 && column < maximum<int64_t>(a.columns, list.width);
      if (column < 0 || column >= a.columns) continue;
      states[column] = state;
      first = minimum(first, static_cast<int>(column));
      end = maximum(end, static_cast<int>(column) + 1);
    }
    if (!good) a.faults[kBadBlockList] = 1;
  };
  enter(a.partial, kPartialBlock);
  if (a.full.counts.data != nullptr) enter(a.full, kFullBlock);

  TW_UNROLL
  for (int lanes = 1; lanes < kWaveSize; lanes *= 2) {
    first = minimum(first, shuffle_xor(first, lanes));
    end = maximum(end, shuffle_xor(end, lanes));
  }
  if (lane_index() < 2) a.reach[2 * int64_t{block_index()} + lane_index()] = lane_index() == 0 ? first : end;
}

}  // namespace tw
