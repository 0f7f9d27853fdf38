// The shared memory of a block that owns 128 rows and streams tiles past them: queries against keys, or the reverse.
// Each side has a first matrix, queries or keys, and a second, the upstream gradient or values.
#pragma once

#include "attention/gradient.h"
#include "attention/work.h"
#include "hopper/operands.h"
#include "hopper/tile_walk.h"
#include "hopper/wave_store.h"

namespace tw::hopper {

template <class C>
class Streams {
  template <int Rows, int Width>
  using Storage = typename Matrix<C, Rows, Width>::Storage;

 public:
  static constexpr bool kByKeys = C::kFindsKeys || C::kFindsValues;
  static constexpr int kTiles = C::kStreamRows / kTileSize;

  /// What the producer tells the consumers of a tile. It lives as long as the tile's first matrix.
  struct alignas(16) Note {
    RowGradient<C> rows[kByKeys ? C::kStreamRows : 2];
    float first_scales[C::kSplit ? C::kStreamRows : 2];
    float second_scales[C::kSplit ? C::kStreamRows : 2];
    int tile;
    int count;
    int head;
    int sums_tile;
    int sequence;
  };

  /// Of a consuming lane's own rows.
  struct Scales {
    float first[kLaneRows];
    float second[kLaneRows];
  };

  /// Takes its memory from the front of `shared`.
  TW_DEVICE Streams(const HopperArguments& arguments, char*& shared)
      : h_(arguments),
        own_first_(decltype(own_first_)::take(shared, 1)),
        own_second_(decltype(own_second_)::take(shared, C::kOwnsSecond ? 1 : 0)),
        first_(decltype(first_)::take(shared, C::kFirstStages)),
        second_(decltype(second_)::take(shared, C::kSecondStages)),
        own_ring_(shared),
        first_ring_(shared),
        second_ring_(shared),
        notes_(reinterpret_cast<Note*>(shared)) {
    shared += C::kFirstStages * sizeof(Note);
  }

  TW_DEVICE void load_own(const Place& place) const {
    if (lane_index() != 0) return;
    const uint32_t full = own_ring_.full(0);
    barrier_arrive_expecting(full, own_first_.kBytes + (C::kOwnsSecond ? own_second_.kBytes : 0));
    own_first_.load(kByKeys ? h_.key : h_.query, full, place.row, place.head, place.batch);
    if (C::kOwnsSecond) own_second_.load(kByKeys ? h_.value : h_.grad_out, full, place.row, place.head, place.batch);
  }

  /// `describe(note)` adds to the note, in every lane.
  template <class Describe>
  TW_DEVICE void load_tile(uint32_t step, TileNote tile, const Place& place, Describe describe) const {
    const auto load = [&](const auto& ring, const auto& panels, const TensorMapWords& map) {
      ring.await_free(step);
      if (lane_index() != 0) return;
      barrier_expect(ring.full(step), panels.kBytes);
      panels[ring.stage(step)].load(map, ring.full(step), place.row, place.head, place.batch);
    };
    load(first_ring_, first_, kByKeys ? h_.query : h_.key);
    Note& note = notes_[first_ring_.stage(step)];
    describe(note);
    TW_UNROLL
    for (int row = lane_index(); C::kSplit && row < C::kStreamRows; row += kWaveSize) {
      note.first_scales[row] = scale_at(kByKeys ? h_.split_query : h_.split_key, place, row);
      note.second_scales[row] = scale_at(kByKeys ? h_.split_grad_out : h_.split_value, place, row);
    }
    sync_wave();
    if (lane_index() == 0) {
      note.tile = tile.word;
      note.count = place.count;
      barrier_arrive(first_ring_.full(step));
    }
    load(second_ring_, second_, kByKeys ? h_.grad_out : h_.value);
    // A lane that fell a round behind would mistake the barrier's phase.
    sync_wave();
    if (lane_index() == 0) barrier_arrive(second_ring_.full(step));
  }

  TW_DEVICE void end(uint32_t step) const {
    first_ring_.await_free(step);
    if (lane_index() != 0) return;
    notes_[first_ring_.stage(step)].tile = -1;
    barrier_arrive(first_ring_.full(step));
  }

  /// The whole of the producer's job in a block of queries.
  TW_DEVICE void produce_keys(const QueryWork<C>& work) const {
    const Arguments& a = h_.attention;
    load_own(work.place(a));
    TileWalk walk(work.key_tiles());
    TW_NO_UNROLL
    for (uint32_t step = 0;; ++step) {
      const TileNote tile = walk.next([&](int index) { return work.verdict_on(a, index); });
      if (!tile.exists()) return end(step);
      load_tile(step, tile, Place::of_keys(a, work.sequence, work.key_head, tile.tile() * C::kStreamRows),
                [](Note&) {});
    }
  }

  [[nodiscard]] TW_DEVICE Scales await_own(const Place& place, int group) const {
    Scales scales{};
    TW_UNROLL
    for (int slot = 0; C::kSplit && slot < kLaneRows; ++slot) {
      const int row = first_wave_row() + tile_row(slot);
      scales.first[slot] = scale_at(kByKeys ? h_.split_key : h_.split_query, place, row);
      if (C::kOwnsSecond) scales.second[slot] = scale_at(kByKeys ? h_.split_value : h_.split_grad_out, place, row);
    }
    own_ring_.await_full(0);
    // Only there does one of the block's own rows affect another's result.
    if (C::kSumsQueries && C::kRaggedKeys) {
      own_first_.clear_from(place.count, group);
      own_second_.clear_from(place.count, group);
    }
    return scales;
  }

  [[nodiscard]] TW_DEVICE TileNote await_first(uint32_t step, int group) const {
    first_ring_.await_full(step);
    const TileNote tile{shuffle(note(step).tile, 0)};
    if (kRagged && tile.exists()) first(step).panels.clear_from(note(step).count, group);
    return tile;
  }

  TW_DEVICE void await_second(uint32_t step, int group) const {
    second_ring_.await_full(step);
    if (kRagged) second(step).panels.clear_from(note(step).count, group);
  }

  /// The group's own rows times the tile's: of the first matrices, and if it owns a second, of the second ones.
  TW_DEVICE void multiply(uint32_t step, int group, const Scales& scales, Tile (&firsts)[kTiles],
                          Tile (&seconds)[kTiles]) const {
    wgmma_begin();
    own_first().multiply(firsts, group * kGroupRows, first(step));
    wgmma_commit();
    if constexpr (C::kOwnsSecond) {
      await_second(step, group);
      wgmma_begin();
      Matrix<C, C::kBlockRows, C::kValueSize>{own_second_}.multiply(seconds, group * kGroupRows, second(step));
      wgmma_commit();
    }
    wgmma_wait<0>();
    finish(firsts, scales.first, note(step).first_scales);
    if constexpr (C::kOwnsSecond) finish(seconds, scales.second, note(step).second_scales);
  }

  /// Stores the wave's rows of a gradient, once it is done with its own rows.
  template <int Tiles>
  TW_DEVICE void write(const RowTensor& gradient, const Place& place, const Tile (&sums)[Tiles], float factor) const {
    if constexpr (C::kSplit) {
      write_gradient<C>(gradient, place, sums, factor, first_wave_row(), 0);
    } else if constexpr (C::kOwnsSecond) {
      store_rows(own_second_, gradient, place, sums, {factor, factor});
    } else {
      store_rows(own_first_, gradient, place, sums, {factor, factor});
    }
  }

  TW_DEVICE void release_first(uint32_t step) const { first_ring_.release(step); }
  TW_DEVICE void release_second(uint32_t step) const { second_ring_.release(step); }

  [[nodiscard]] TW_DEVICE const Note& note(uint32_t step) const { return notes_[first_ring_.stage(step)]; }
  [[nodiscard]] TW_DEVICE Matrix<C, C::kBlockRows, C::kHeadSize> own_first() const { return {own_first_}; }
  [[nodiscard]] TW_DEVICE Matrix<C, C::kStreamRows, C::kHeadSize> first(uint32_t step) const {
    return {first_[first_ring_.stage(step)]};
  }
  [[nodiscard]] TW_DEVICE Matrix<C, C::kStreamRows, C::kValueSize> second(uint32_t step) const {
    return {second_[second_ring_.stage(step)]};
  }

 private:
  static constexpr bool kRagged = kByKeys ? C::kRaggedQueries : C::kRaggedKeys;

  static TW_DEVICE float scale_at(const SplitTensor& tensor, const Place& place, int row) {
    return row < place.count ? tensor.scales[place.number + row] : 0;
  }

  static TW_DEVICE void finish(Tile (&products)[kTiles], const float (&row_scales)[kLaneRows], const float* scales) {
    pin(products);
    if constexpr (C::kSplit) {
      with_column_scales(products, scales, [&](float& x, int slot, float scale) { x = x * row_scales[slot] * scale; });
    }
  }

  const HopperArguments& h_;
  Storage<C::kBlockRows, C::kHeadSize> own_first_;
  Storage<C::kBlockRows, C::kValueSize> own_second_;
  Storage<C::kStreamRows, C::kHeadSize> first_;
  Storage<C::kStreamRows, C::kValueSize> second_;
  Ring<1> own_ring_;
  Ring<C::kFirstStages> first_ring_;
  Ring<C::kSecondStages> second_ring_;
  Note* notes_;
};

}  // namespace tw::hopper
