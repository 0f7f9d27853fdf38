// Attention's forward pass. Each wave owns some rows of a block of queries, and the block streams the keys past them:
// a tile's values load during its scores, and the next tile's keys during its weighted sum.
#pragma once

#include "attention/softmax.h"
#include "attention/work.h"
#include "portable/head_pieces.h"

namespace tw {

/// A block's queries, its slice of their results, and its part of the keys.
template <class C>
struct ForwardWork {
  int first_column;
  int split;
  QueryWork<C> queries;

  TW_DEVICE ForwardWork(const Arguments& a, int number)
      : first_column(take_digit(number, C::kSlices) * C::kSliceWidth),
        split(take_digit(number, a.splits)),
        queries(QueryWork<C>::numbered(a, number)) {}
};

template <class C>
TW_DEVICE void attention_forward(const Arguments& a) {
  using KeyHead = Head<C, C::kHeadSize>;
  constexpr int kM = C::kWaveTiles;
  const ForwardWork<C> own(a, block_index());
  const QueryWork<C>& work = own.queries;
  const Sequence& sequence = work.sequence;
  if (work.block.rows <= 0 || is_taken<C>(a, sequence.index, work.key_head)) return;

  char* shared = shared_memory();
  const typename KeyHead::Own queries(shared);
  const typename KeyHead::Streamed keys(shared);
  const SharedRows<C, C::kStreamRows, C::kSliceWidth> values(shared);
  auto* bad_page = reinterpret_cast<volatile int32_t*>(shared);
  const int split_tiles = ceil_div(work.key_tiles(), a.splits);
  const int first_tile = own.split * split_tiles;
  const TileSet<C::kMostVerdicts> tiles(shared + sizeof(Chunk), 0, minimum(first_tile + split_tiles, work.key_tiles()));

  const auto load_own = [&](int column) { load_queries(queries, a.query, sequence, work.block, column); };
  load_own(0);
  if (thread_index() == 0) *bad_page = 0;
  const int wave = wave_index();
  tiles.fill(wave, C::kThreads / kWaveSize, [&](int tile) { return work.verdict_on(a, tile); }, first_tile);
  sync_block();
  const auto load_tile_of_keys = [&](int tile) {
    if (tile >= 0 && load_keys<C::kAlignedKeys>(keys, a, a.key, sequence, work.key_head, tile * C::kStreamRows))
      *bad_page = 1;
    commit_copies();
  };
  int tile = tiles.next(first_tile);
  load_tile_of_keys(tile);

  const int first_row = wave * kM * kTileSize;
  const float scale = scale_of(a);
  Softmax<C> softmax[kM];
  Tile sums[kM][C::kSliceWidth / kTileSize];
  TW_UNROLL
  for (int m = 0; m < kM; ++m) {
    softmax[m] = Softmax<C>(a, sequence, work.block, first_row + m * kTileSize, scale);
    clear(sums[m]);
  }
  // The loads' branch keeps the compiler from scheduling the weighted sum into the shrinking, which takes more
  // registers than sums of this size leave.
  constexpr bool kLoadsLate = kM * C::kSliceWidth / kTileSize * kTileElements >= 128;
  while (tile >= 0) {
    const int first_key = tile * C::kStreamRows;
    await_loads();
    load_keys<C::kAlignedValues>(values, a, a.value, sequence, work.key_head, first_key, own.first_column);
    commit_copies();
    Tile scores[kM][C::kStreamRows / kTileSize];
    KeyHead::multiply(scores, queries, first_row, keys, load_own, [&](int column) {
      load_keys<C::kAlignedKeys>(keys, a, a.key, sequence, work.key_head, first_key, column);
    });
    const bool partial = tiles.is_partial(tile);
    tile = tiles.next(tile + 1);
    await_loads();
    if (!kLoadsLate) load_tile_of_keys(tile);
    TW_UNROLL
    for (int m = 0; m < kM; ++m) {
      softmax[m].find_maxima(a, scores[m], first_key, partial);
      softmax[m].shrink(sums[m]);
    }
    if (kLoadsLate) load_tile_of_keys(tile);
    TW_UNROLL
    for (int m = 0; m < kM; ++m) softmax[m].exponentiate(a, scores[m], first_key);
    values.accumulate(sums, scores, 0);
  }
  await_loads();

  const ForwardWork<C> done(a, block_index_again());
  const int first_done = wave_index() * kM * kTileSize;
  TW_UNROLL
  for (int m = 0; m < kM; ++m) {
    if (C::kPageSize > 0 && *bad_page != 0) softmax[m].spoil(kBadPage);
    softmax[m].write(a, done.queries, sums[m], first_done + m * kTileSize, done.first_column, done.split);
  }
}

}  // namespace tw
