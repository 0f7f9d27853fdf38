// Attention's forward pass for at most 16 rows per key head, where only the rate of reading keys counts.
// Each wave streams its own 16 keys of every tile through its own buffers, so no wave waits for another until the end.
#pragma once

#include "attention/softmax.h"
#include "attention/work.h"
#include "portable/shared_rows.h"

namespace tw {

/// One wave's buffers. An 8-bit cache is copied as it is, so that the copy stays asynchronous, and widened on arrival.
template <class C>
class KeyStream {
  template <int Width, class T = typename C::Element>
  using Rows = SharedRows<C, kTileSize, Width, kWaveSize, T>;
  using Keys = Rows<C::kHeadSize, typename C::Stored>;
  using Values = Rows<C::kValueSize, typename C::Stored>;
  static constexpr bool kWidens = !kSame<typename C::Stored, typename C::Element>;
  /// Widening to fp16 takes a quarter of the instructions, and weights suit it too. Queries may not.
  using WideValue = Either<kWidens && sizeof(typename C::Element) == 2, Float16, typename C::Element>;
  static constexpr int kStageBytes = Keys::kBytes + Values::kBytes;

 public:
  static constexpr int kStages = C::kStages;
  static constexpr int kBytes =
      kStages * kStageBytes +
      (kWidens ? Rows<(C::kHeadSize > C::kValueSize ? C::kHeadSize : C::kValueSize)>::kBytes : 0);

  TW_DEVICE explicit KeyStream(char* shared) : shared_(shared) {}

  /// Returns whether this lane met a bad page id.
  [[nodiscard]] TW_DEVICE bool load(const Arguments& a, const QueryWork<C>& work, int stage, int first_key) const {
    char* at = shared_ + stage * kStageBytes;
    const Keys keys(at);
    const Values values(at);
    load_keys<C::kAlignedKeys>(keys, a, a.key, work.sequence, work.key_head, first_key);
    return load_keys<C::kAlignedValues>(values, a, a.value, work.sequence, work.key_head, first_key);
  }

  [[nodiscard]] TW_DEVICE Rows<C::kHeadSize> keys(int stage) const {
    return ready<C::kHeadSize, typename C::Element>(stage * kStageBytes);
  }
  /// Ends the use of the keys.
  [[nodiscard]] TW_DEVICE Rows<C::kValueSize, WideValue> values(int stage) const {
    return ready<C::kValueSize, WideValue>(stage * kStageBytes + Keys::kBytes);
  }

 private:
  template <int Width, class T>
  [[nodiscard]] TW_DEVICE Rows<Width, T> ready(int offset) const {
    char* from = shared_ + offset;
    char* to = kWidens ? shared_ + kStages * kStageBytes : from;
    const Rows<Width, T> rows(to);
    if constexpr (kWidens) {
      sync_wave();
      rows.widen(Rows<Width, typename C::Stored>(from));
      sync_wave();
    }
    return rows;
  }

  char* shared_;
};

template <class C>
TW_DEVICE void attention_decode(const Arguments& a) {
  using Stream = KeyStream<C>;
  constexpr int kWaves = C::kThreads / kWaveSize;
  int number = block_index();
  const int split = take_digit(number, a.splits);
  const auto work = QueryWork<C>::numbered(a, number);
  if (work.block.rows <= 0) return;

  char* shared = shared_memory();
  const SharedRows<C, kTileSize, C::kHeadSize> queries(shared);
  const int split_tiles = ceil_div(work.key_tiles(), a.splits);
  const int first_tile = split * split_tiles;
  const TileSet<C::kMostVerdicts> tiles(shared + kWaves * Stream::kBytes, first_tile,
                                        minimum(first_tile + split_tiles, work.key_tiles()));
  load_queries(queries, a.query, work.sequence, work.block);
  commit_copies();
  const int wave = wave_index();
  tiles.fill(wave, kWaves, [&](int tile) { return work.verdict_on(a, tile); });
  sync_block();

  const Stream stream(shared + wave * Stream::kBytes);
  const auto first_key_of = [&](int tile) { return tile * C::kStreamRows + wave * kTileSize; };
  Softmax<C> softmax(a, work.sequence, work.block, 0);
  bool bad_page = false;
  int ahead = tiles.next(first_tile);
  const auto load_ahead = [&](int stage) {
    if (ahead >= 0) {
      bad_page |= stream.load(a, work, stage, first_key_of(ahead));
      ahead = tiles.next(ahead + 1);
    }
    commit_copies();
  };
  TW_NO_UNROLL
  for (int stage = 0; stage < Stream::kStages - 1; ++stage) load_ahead(stage);
  await_loads<Stream::kStages - 1>();

  Tile sums[1][C::kValueSize / kTileSize];
  clear(sums[0]);
  int stage = 0;
  for (int tile = tiles.next(first_tile); tile >= 0; tile = tiles.next(tile + 1)) {
    load_ahead(stage == 0 ? Stream::kStages - 1 : stage - 1);
    wait_copies<Stream::kStages - 1>();
    sync_wave();
    Tile scores[1][1];
    queries.multiply(scores, 0, stream.keys(stage));
    softmax.weigh(a, scores[0], first_key_of(tile), tiles.is_partial(tile));
    softmax.shrink(sums[0]);
    stream.values(stage).accumulate(sums, scores, 0);
    sync_wave();
    stage = stage == Stream::kStages - 1 ? 0 : stage + 1;
  }
  wait_copies<0>();

  const auto state_of = [&](int owner) { return reinterpret_cast<float*>(shared + owner * Stream::kBytes); };
  if (ballot(bad_page) != 0) softmax.spoil(kBadPage);
  if (wave != 0) softmax.save(state_of(wave), sums[0]);
  sync_block();
  if (wave != 0) return;
  TW_NO_UNROLL
  for (int other = 1; other < kWaves; ++other) softmax.merge(state_of(other), sums[0]);
  softmax.write(a, work, sums[0], 0, 0, split);
}

}  // namespace tw
