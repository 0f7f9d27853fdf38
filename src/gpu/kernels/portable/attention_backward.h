// Attention's backward pass, as one kernel for the queries' gradient and one for the keys' and values'. Both recompute
// the weights, so that every sum has one owner: there are no atomics, and the bits are the same on every run.
// Each streams two buffers in turn, one loading while the other is used.
#pragma once

#include "attention/gradient.h"
#include "attention/work.h"
#include "portable/head_pieces.h"

namespace tw {

template <class C, int Width>
inline constexpr int kSliceTiles = (Width < C::kSliceWidth ? Width : C::kSliceWidth) / kTileSize;

template <class C>
TW_DEVICE void attention_query_gradient(const Arguments& a) {
  using KeyHead = Head<C, C::kHeadSize>;
  using ValueHead = Head<C, C::kValueSize>;
  constexpr int kM = C::kWaveTiles;
  int number = block_index();
  const int first_column = take_digit(number, C::kSlices) * C::kSliceWidth;
  const auto work = QueryWork<C>::numbered(a, number);
  const Sequence& sequence = work.sequence;
  if (work.block.rows <= 0 || is_taken<C>(a, sequence.index, work.key_head)) return;

  char* shared = shared_memory();
  const typename KeyHead::Own queries(shared);
  const typename ValueHead::Own upstream(shared);
  const typename KeyHead::Streamed keys(shared);
  const typename ValueHead::Streamed values(shared);
  const TileSet<C::kMostVerdicts> tiles(shared, 0, work.key_tiles());

  const auto fetch_queries = [&](int column) { load_queries(queries, a.query, sequence, work.block, column); };
  const auto fetch_upstream = [&](int column) { load_queries(upstream, a.grad_out, sequence, work.block, column); };
  fetch_queries(0);
  fetch_upstream(0);
  const int wave = wave_index();
  tiles.fill(wave, C::kThreads / kWaveSize, [&](int tile) { return work.verdict_on(a, tile); });
  sync_block();
  const auto load_values = [&](int tile) {
    if (tile >= 0) load_keys<C::kAlignedValues>(values, a, a.value, sequence, work.key_head, tile * C::kStreamRows);
    commit_copies();
  };
  const int first_row = wave * kM * kTileSize;
  QueryGradients<C> gradients[kM];
  Tile sums[kM][C::kSliceWidth / kTileSize];
  TW_UNROLL
  for (int m = 0; m < kM; ++m) {
    gradients[m] = QueryGradients<C>(a, sequence, work.block, first_row + m * kTileSize, first_column == 0);
    clear(sums[m]);
  }
  const auto sweep = [&](bool measuring) {
    int tile = tiles.next(0);
    load_values(tile);
    while (tile >= 0) {
      const int first_key = tile * C::kStreamRows;
      const auto fetch_keys = [&](int column) {
        load_keys<C::kAlignedKeys>(keys, a, a.key, sequence, work.key_head, first_key, column);
      };
      await_loads();
      fetch_keys(0);
      commit_copies();
      Tile products[kM][C::kStreamRows / kTileSize];
      Tile score_gradients[kM][C::kStreamRows / kTileSize];
      ValueHead::multiply(score_gradients, upstream, first_row, values, fetch_upstream, [&](int column) {
        load_keys<C::kAlignedValues>(values, a, a.value, sequence, work.key_head, first_key, column);
      });
      const bool partial = tiles.is_partial(tile);
      tile = tiles.next(tile + 1);
      await_loads();
      load_values(tile);
      KeyHead::multiply(products, queries, first_row, keys, fetch_queries, fetch_keys);
      TW_UNROLL
      for (int m = 0; m < kM; ++m)
        gradients[m].apply(a, products[m], score_gradients[m], first_key, partial, measuring);
      if (!measuring) KeyHead::accumulate(sums, score_gradients, keys, first_column, fetch_keys);
    }
  };
  if constexpr (QueryGradients<C>::kMeasures) {
    TW_UNROLL
    for (int m = 0; m < kM; ++m) gradients[m].begin_measuring();
    sweep(true);
    TW_UNROLL
    for (int m = 0; m < kM; ++m) gradients[m].end_measuring(a, sequence, work.block, first_row + m * kTileSize);
  }
  sweep(false);
  wait_copies<0>();

  // Finding this anew spares its registers through the sweep.
  const auto done = QueryWork<C>::numbered(a, block_index_again() / C::kSlices);
  TW_UNROLL
  for (int m = 0; m < kM; ++m) {
    gradients[m].finish(a);
    write_query_gradient<C>(a, done.sequence, done.block, sums[m], first_row + m * kTileSize, first_column);
  }
}

template <class C>
TW_DEVICE void attention_key_gradients(const Arguments& a) {
  using KeyHead = Head<C, C::kHeadSize>;
  using ValueHead = Head<C, C::kValueSize>;
  static_assert(C::kWaveTiles == 1 && C::kBlockHeads == 1 && C::kStreamRows <= C::kThreads);
  int number = block_index();
  const int first_column = take_digit(number, C::kSlices) * C::kSliceWidth;
  const KeyWork<C> own(a, number);
  const Sequence longest = own.longest(a);
  if (own.place(a).count <= 0 || is_taken<C>(a, own.first_sequence, own.key_head)) return;
  // The sums leave no registers in which to keep `own` through a sweep.
  const auto own_again = [&] { return KeyWork<C>(a, block_index_again() / C::kSlices); };

  char* shared = shared_memory();
  const typename KeyHead::Own keys(shared);
  const typename ValueHead::Own values(shared);
  const typename KeyHead::Streamed queries(shared);
  const typename ValueHead::Streamed upstream(shared);
  auto* rows = reinterpret_cast<RowGradient<C>*>(shared);
  load_keys<C::kAlignedKeys>(keys, a, a.key, longest, own.key_head, own.first_key());
  load_keys<C::kAlignedValues>(values, a, a.value, longest, own.key_head, own.first_key());

  Tile key_sums[1][kSliceTiles<C, C::kHeadSize>];
  Tile value_sums[1][kSliceTiles<C, C::kValueSize>];
  clear(key_sums[0]);
  clear(value_sums[0]);
  const auto sweep = [&](const Sequence& sequence, int first_step) {
    const KeyWork<C> work = own_again();
    const int wave = wave_index();
    const int first_row = wave * kTileSize;
    const TileSet<> steps(rows + C::kStreamRows, first_step,
                          minimum(first_step + kStepsAtOnce, work.steps(a, sequence)));
    sync_block();
    steps.fill(wave, C::kThreads / kWaveSize, [&](int step) { return work.verdict_on(a, sequence, step); });
    sync_block();
    int step = steps.next(first_step);
    if (step < 0) return;
    const auto block_of = [&](int number) {
      const auto at = work.step(a, sequence, number);
      return RowBlock<1>(sequence, at.head, at.tile, C::kStreamRows);
    };
    RowBlock<1> block = block_of(step);
    load_queries(queries, a.query, sequence, block);
    commit_copies();
    KeyGradients<C> gradients(a, sequence, work.first_key() + first_row);
    const auto fetch_keys = [&](int column) {
      load_keys<C::kAlignedKeys>(keys, a, a.key, sequence, work.key_head, work.first_key(), column);
    };
    const auto fetch_values = [&](int column) {
      load_keys<C::kAlignedValues>(values, a, a.value, sequence, work.key_head, work.first_key(), column);
    };
    while (step >= 0) {
      const auto fetch_queries = [&](int column) { load_queries(queries, a.query, sequence, block, column); };
      // `block` moves on before the last use of this.
      const auto fetch_upstream = [&, block](int column) {
        load_queries(upstream, a.grad_out, sequence, block, column);
      };
      await_loads();
      fetch_upstream(0);
      commit_copies();
      const auto statistics_of = [&](int row) {
        return PairGradient<C>::read_row(a, sequence, block.first_head, block.position(row), row < block.rows);
      };
      // The product hides their loads, except on cards whose tiles are short for lack of registers.
      constexpr bool kStoresLate = C::kStreamRows > kTileSize;
      RowGradient<C> statistics{};
      if (kStoresLate) statistics = statistics_of(thread_index() % C::kStreamRows);
      for (int row = thread_index(); !kStoresLate && row < C::kStreamRows; row += C::kThreads)
        rows[row] = statistics_of(row);
      gradients.use_head(a, block.first_head, work.first_key() + first_row);
      const bool partial = steps.is_partial(step);
      step = steps.next(step + 1);
      Tile weights[1][C::kStreamRows / kTileSize];
      Tile score_gradients[1][C::kStreamRows / kTileSize];
      KeyHead::multiply(weights, keys, first_row, queries, fetch_keys, fetch_queries);
      if (kStoresLate && thread_index() < C::kStreamRows) rows[thread_index()] = statistics;
      await_loads();
      ValueHead::multiply(score_gradients, values, first_row, upstream, fetch_values, fetch_upstream);
      gradients.apply(a, weights[0], score_gradients[0], rows, block.first_row, partial);
      KeyHead::accumulate(key_sums, score_gradients, queries, first_column, fetch_queries);
      sync_block();
      if (step >= 0) {
        block = block_of(step);
        fetch_queries(0);
      }
      commit_copies();
      ValueHead::accumulate(value_sums, weights, upstream, first_column, fetch_upstream);
    }
  };
  // One loop, as AMD's compiler would spill the sums between two.
  for (int index = own.first_sequence, first = 0;;) {
    const Sequence sequence(a, index);
    sweep(sequence, first);
    const KeyWork<C> work = own_again();
    first = first + kStepsAtOnce < work.steps(a, sequence) ? first + kStepsAtOnce : 0;
    index += first == 0 ? 1 : 0;
    if (index >= work.end_sequence) break;
  }
  commit_copies();
  wait_copies<0>();

  const Place place = own_again().place(a);
  const int first_row = wave_index() * kTileSize;
  write_gradient<C>(a.grad_key, place, key_sums[0], a.scale, first_row, first_column);
  write_gradient<C>(a.grad_value, place, value_sums[0], 1, first_row, first_column);
}

}  // namespace tw
