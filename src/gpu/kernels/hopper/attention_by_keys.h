// The gradients of keys and values on Hopper. A block owns 128 keys, 64 per consuming group, and streams queries past
// them. With C::kSumsQueries one pass gives the queries' gradient too. For wide heads, registers hold only the keys' or
// only the values' gradient, and the kernel runs once for each.
#pragma once

#include "hopper/query_sums.h"
#include "hopper/streams.h"

namespace tw {
namespace hopper {

template <class C>
class KeyBlock {
 public:
  TW_DEVICE KeyBlock(const HopperArguments& arguments, char* shared)
      : h_(arguments), a_(arguments.attention), query_sums_(shared), streams_(arguments, shared) {
    query_sums_.make_barriers(shared);
  }

  TW_DEVICE void produce(const KeyWork<C>& work) const {
    streams_.load_own(work.place(a_));
    uint32_t step = 0;
    TW_NO_UNROLL
    for (int index = work.first_sequence; index < work.end_sequence; ++index) {
      const Sequence sequence(a_, index);
      TileWalk walk(work.steps(a_, sequence));
      TW_NO_UNROLL
      for (;; ++step) {
        const TileNote next = walk.next([&](int number) { return work.verdict_on(a_, sequence, number); });
        if (!next.exists()) break;
        const auto at = work.step(a_, sequence, next.tile());
        produce_tile(sequence, at.head, next.renumbered(at.tile), step);
      }
    }
    streams_.end(step);
  }

  TW_DEVICE void consume(const KeyWork<C>& work, int group) const {
    Tile key_sums[C::kHeadSize / kTileSize];
    Tile value_sums[C::kValueSize / kTileSize];
    clear(key_sums);
    clear(value_sums);
    const auto scales = streams_.await_own(work.place(a_), group);
    const int first_key = work.first_key() + first_wave_row();
    KeyGradients<C> gradients(a_, work.longest(a_), first_key);
    int sums_tile = 0;
    uint32_t step = 0;
    for (;; ++step) {
      const TileNote tile = streams_.await_first(step, group);
      if (!tile.exists()) break;
      const auto& note = streams_.note(step);
      if (C::kSharedKeys) gradients = {a_, Sequence(a_, note.sequence), first_key};
      gradients.use_head(a_, note.head, first_key);
      Tile products[kTiles];
      Tile upstream[kTiles];
      if (!C::kOwnsSecond) clear(upstream);
      streams_.multiply(step, group, scales, products, upstream);
      if (!C::kFindsValues) streams_.release_second(step);
      gradients.apply(a_, products, upstream, note.rows, tile.tile() * C::kStreamRows, tile.partial());

      if constexpr (C::kFindsValues) {
        if (!C::kOwnsSecond) streams_.await_second(step, group);
        streams_.second(step).accumulate(value_sums, {products, note.second_scales});
      }
      if constexpr (C::kFindsKeys) {
        const Weights<C, kTiles> score_gradients(upstream, note.first_scales);
        streams_.first(step).accumulate(key_sums, score_gradients);
        if constexpr (C::kSumsQueries) query_sums_.share(step, score_gradients.packed);
      }
      const int earlier_tile = sums_tile;
      sums_tile = note.sums_tile;
      wgmma_wait<0>();
      if constexpr (C::kFindsKeys) pin(key_sums);
      if constexpr (C::kFindsValues) pin(value_sums);
      if (C::kFindsValues) streams_.release_second(step);
      streams_.release_first(step);
      if (step > 0) add_to_queries(step - 1, earlier_tile, group);
    }
    if (C::kSumsQueries && step > 0) {
      query_sums_.await_shared(step - 1);
      add_to_queries(step - 1, sums_tile, group);
    }
    const Place place = work.place(a_);
    if (C::kFindsKeys) streams_.write(a_.grad_key, place, key_sums, a_.scale);
    if (C::kFindsValues) streams_.write(a_.grad_value, place, value_sums, 1);
  }

 private:
  static constexpr int kTiles = Streams<C>::kTiles;

  TW_DEVICE void produce_tile(const Sequence& sequence, int head, TileNote tile, uint32_t step) const {
    const int first = tile.tile() * C::kStreamRows;
    streams_.load_tile(step, tile, Place::of_queries(a_, sequence, head, first), [&](auto& note) {
      RowGradient<C> rows[C::kStreamRows / kWaveSize];
      TW_UNROLL
      for (int n = 0; n < C::kStreamRows / kWaveSize; ++n) {
        const int position = first + n * kWaveSize + lane_index();
        rows[n] = PairGradient<C>::read_row(a_, sequence, head, minimum(position, sequence.query_length - 1),
                                            position < sequence.query_length);
      }
      TW_UNROLL
      for (int n = 0; n < C::kStreamRows / kWaveSize; ++n) note.rows[n * kWaveSize + lane_index()] = rows[n];
      if (lane_index() != 0) return;
      note.head = head;
      note.sequence = sequence.index;
      if (!C::kSumsQueries) return;
      const int slot = first_slot(a_.rows, a_.query_offsets, a_.sequences, sequence.index) + tile.tile();
      note.sums_tile = head * a_.rows.slots + minimum(slot, a_.rows.slots - 1);
    });
  }

  TW_DEVICE void add_to_queries(uint32_t step, int sums_tile, int group) const {
    if constexpr (C::kSumsQueries) query_sums_.add(h_.query_sums, sums_tile, step, group, streams_.own_first().panels);
  }

  const HopperArguments& h_;
  const Arguments& a_;
  QuerySums<C> query_sums_;
  Streams<C> streams_;
};

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_key_gradients(const HopperArguments& arguments) {
  const Arguments& a = arguments.attention;
  const KeyWork<C> work(a, block_index());
  if (work.place(a).count <= 0 || (C::kSplit && irregular(a, work.first_sequence, work.key_head) != 0)) return;
  const hopper::KeyBlock<C> kernel(arguments, shared_memory());
  hopper::specialise([&](int) { kernel.produce(work); }, [&](int group) { kernel.consume(work, group); });
}

}  // namespace tw
