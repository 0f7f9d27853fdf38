// Hopper kernels in which a block owns 128 queries: the fp32 forward pass, and the queries' gradient without atomics.
// The two consuming groups drift apart, so that one's softmax hides under the other's products.
#pragma once

#include "attention/softmax.h"
#include "hopper/streams.h"

namespace tw {
namespace hopper {

/// `consume(streams, work, scales, group)` is the consumers' job.
template <class C, class Consume>
TW_DEVICE void stream_keys(const HopperArguments& arguments, Consume consume) {
  const Arguments& a = arguments.attention;
  const auto work = QueryWork<C>::numbered(a, block_index());
  if (work.block.rows <= 0 || (C::kSplit && irregular(a, work.sequence.index, work.key_head) != 0)) return;
  char* shared = shared_memory();
  const Streams<C> streams(arguments, shared);
  specialise([&](int) { streams.produce_keys(work); },
             [&](int group) { consume(streams, work, streams.await_own(work.place(a), group), group); });
}

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_split_forward(const HopperArguments& arguments) {
  using namespace hopper;
  constexpr int kTiles = Streams<C>::kTiles;
  const Arguments& a = arguments.attention;
  stream_keys<C>(arguments, [&](const Streams<C>& streams, const QueryWork<C>& work, const auto& scales, int group) {
    Softmax<C> softmax(a, work.sequence, work.block, first_wave_row());
    Tile sums[C::kValueSize / kTileSize];
    clear(sums);
    for (uint32_t step = 0;; ++step) {
      const TileNote tile = streams.await_first(step, group);
      if (!tile.exists()) break;
      Tile scores[kTiles];
      streams.multiply(step, group, scales, scores, scores);
      softmax.weigh(a, scores, tile.tile() * C::kStreamRows, tile.partial());
      softmax.shrink(sums);
      const Weights<C, kTiles> weights(scores, streams.note(step).second_scales);
      streams.await_second(step, group);
      streams.release_first(step);
      streams.second(step).accumulate(sums, weights);
      streams.release_second(step);
    }
    softmax.write(a, work, sums, first_wave_row(), 0, 0);
  });
}

template <class C>
TW_DEVICE void hopper_query_gradient(const HopperArguments& arguments) {
  using namespace hopper;
  constexpr int kTiles = Streams<C>::kTiles;
  const Arguments& a = arguments.attention;
  stream_keys<C>(arguments, [&](const Streams<C>& streams, const QueryWork<C>& work, const auto& scales, int group) {
    QueryGradients<C> gradients(a, work.sequence, work.block, first_wave_row(), false);
    Tile sums[C::kHeadSize / kTileSize];
    clear(sums);
    for (uint32_t step = 0;; ++step) {
      const TileNote tile = streams.await_first(step, group);
      if (!tile.exists()) break;
      Tile products[kTiles];
      Tile upstream[kTiles];
      streams.multiply(step, group, scales, products, upstream);
      streams.release_second(step);
      gradients.apply(a, products, upstream, tile.tile() * C::kStreamRows, tile.partial(), false);
      streams.first(step).accumulate(sums, {upstream, streams.note(step).first_scales});
      wgmma_wait<0>();
      pin(sums);
      streams.release_first(step);
    }
    streams.write(a.grad_query, work.place(a), sums, work.sequence.bad ? not_a_number() : a.scale);
  });
}

}  // namespace tw
