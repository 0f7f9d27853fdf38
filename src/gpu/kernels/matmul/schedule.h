// Which rows and columns a block computes. The host does not know how many rows an expert has, so it launches for the
// most tiles that there can be, and those past the last are empty.
#pragma once

#include "matmul/groups.h"

namespace tw {

struct TilePlace {
  int down, across;
};

TW_DEVICE TilePlace place_in(const TileGrid& grid, uint32_t number) {
  const uint32_t band = number / (grid.band * grid.across);
  const uint32_t within = number - band * grid.band * grid.across;
  const uint32_t height = minimum<uint32_t>(grid.band, grid.down - band * grid.band);
  return {static_cast<int>(band * grid.band + within % height), static_cast<int>(within / height)};
}

/// Consecutive sorted positions of one expert.
struct RowTile {
  int expert, first, rows;
};

/// Tiles are numbered without gaps, in order of experts. The whole wave calls this.
template <int Rows>
TW_DEVICE RowTile find_row_tile(const Groups& g, int number) {
  const int span = ceil_div(g.experts, kWaveSize);
  const int end = minimum((lane_index() + 1) * span, g.experts);
  const auto tiles_of = [&](int e) { return ceil_div(g.offsets[e + 1] - g.offsets[e], Rows); };
  int tiles = 0;
  for (int e = lane_index() * span; e < end; ++e) tiles += tiles_of(e);
  int rest = number - sum_before(tiles);
  const bool is_mine = rest >= 0 && rest < tiles;
  RowTile tile{lane_index() * span, 0, 0};
  if (is_mine) {
    for (; rest >= tiles_of(tile.expert); ++tile.expert) rest -= tiles_of(tile.expert);
    tile.first = g.offsets[tile.expert] + rest * Rows;
    tile.rows = minimum(g.offsets[tile.expert + 1] - tile.first, Rows);
  }
  const int owner = count_trailing_zeros(ballot(is_mine)) % kWaveSize;
  return {shuffle(tile.expert, owner), shuffle(tile.first, owner), shuffle(tile.rows, owner)};
}

/// Sorts up to kMostUnsortedPairs on the spot, which saves a launch. There is a tile for each pair, which is empty
/// unless that pair is the first of its rows.
template <int Rows, int Threads>
TW_DEVICE RowTile gather_row_tile(const Groups& g, int number, Slot* slots, int32_t* experts) {
  static_assert(Threads >= kMostUnsortedPairs);
  const int own = thread_index();
  const Slot slot = own < g.pairs ? slot_of(g, own) : Slot{};
  if (own < g.pairs) experts[own] = expert_of(g, own);
  sync_block();
  const int expert = experts[number];
  int lower = 0;
  int count = 0;
  int leader_rank = 0;
  int own_rank = 0;
  for (int pair = 0; pair < g.pairs; ++pair) {
    const int other = experts[pair];
    lower += other >= 0 && other < expert ? 1 : 0;
    count += other == expert ? 1 : 0;
    leader_rank += other == expert && pair < number ? 1 : 0;
    own_rank += other == expert && pair < own ? 1 : 0;
  }
  if (expert < 0 || leader_rank % Rows != 0) return {};
  const int row = own_rank - leader_rank;
  if (own < g.pairs && experts[own] == expert && row >= 0 && row < Rows) slots[row] = slot;
  return {expert, lower + leader_rank, minimum(count - leader_rank, Rows)};
}

/// The whole block finds a tile and fills `slots` for its rows. `spare` is kMostUnsortedPairs words of shared memory.
template <class C>
TW_DEVICE RowTile open_row_tile(const Groups& g, int number, Slot* slots, int32_t* spare) {
  RowTile tile{0, number * C::kRows, minimum(g.pairs - number * C::kRows, C::kRows)};
  if constexpr (C::kGrouping == kFromIds) {
    tile = gather_row_tile<C::kRows, C::kThreads>(g, number, slots, spare);
  } else {
    if constexpr (C::kGrouping == kFromSort) tile = find_row_tile<C::kRows>(g, number);
    for (int row = thread_index(); row < tile.rows; row += C::kThreads) {
      slots[row] = C::kGrouping == kFromSort ? g.slots[tile.first + row] : slot_of(g, tile.first + row);
    }
  }
  sync_block();
  return tile;
}

}  // namespace tw
