// Attention's forward pass on Hopper. Blocks stay resident and take blocks of queries from a counter, which balances
// uneven masks. The two consuming groups take turns on the tensor cores, so that one's softmax hides under the other's
// products. A turn is one tile's scores and the weighted sum of the tile before it, even if that was another block's.
#pragma once

#include "attention/softmax.h"
#include "attention/work.h"
#include "hopper/tile_walk.h"
#include "hopper/wave_store.h"

namespace tw {
namespace hopper {

template <class C>
class Forward {
 public:
  TW_DEVICE Forward(const HopperArguments& arguments, char* shared)
      : h_(arguments),
        a_(arguments.attention),
        queries_(decltype(queries_)::take(shared, C::kQueryStages)),
        keys_(decltype(keys_)::take(shared, kStages)),
        values_(decltype(values_)::take(shared, kStages)),
        staging_(decltype(staging_)::take(shared, 1)),
        query_ring_(shared),
        key_ring_(shared),
        value_ring_(shared),
        notes_(reinterpret_cast<Notes*>(shared)) {}

  TW_DEVICE void produce() const {
    uint32_t round = 0;
    uint32_t step = 0;
    Place previous{};
    // Values follow the next tile's keys, which are needed first.
    const auto load_previous_values = [&] {
      if (step > 0) load(value_ring_, values_, h_.value, step - 1, previous, [] {});
    };
    for (int item = block_index(); item < h_.work_items; item = take_item()) {
      const auto work = QueryWork<C>::numbered(a_, item);
      if (work.block.rows <= 0) continue;
      load(query_ring_, queries_, h_.query, round, work.place(a_), [&] { notes_->work[round % kWorkNotes] = work; });
      ++round;
      TileWalk walk(work.key_tiles());
      TileNote tile{};
      TW_NO_UNROLL
      for (bool started = false; !started || tile.exists(); started = true) {
        const TileNote next = walk.next([&](int index) { return work.verdict_on(a_, index); });
        if (started || !next.exists()) {
          const Place place = Place::of_keys(a_, work.sequence, work.key_head, tile.tile() * C::kStreamRows);
          load(key_ring_, keys_, h_.key, step, place, [&] {
            notes_->tiles[key_ring_.stage(step)] = {{started ? tile.followed_by(next).word : kBlank, place.count}};
          });
          load_previous_values();
          previous = place;
          ++step;
        }
        tile = next;
      }
    }
    key_ring_.await_free(step);
    if (lane_index() == 0) {
      notes_->tiles[key_ring_.stage(step)] = {{kEnd, 0}};
      barrier_arrive(key_ring_.full(step));
    }
    load_previous_values();
  }

  /// The first turn's weighted sum and the last one's scores are of nothing, and are thrown away.
  TW_DEVICE void consume(int group) const {
    Softmax<C> softmax;
    Tile sums[C::kValueSize / kTileSize] = {};
    Tile scores[C::kStreamRows / kTileSize];
    PackedTile weights[C::kStreamRows / kTileSize] = {};
    TileNote previous{kBlank};
    int previous_count = 0;
    uint32_t rounds = 0;
    if (group == 1) pass_turn(group);
    for (uint32_t step = 0;; ++step) {
      key_ring_.await_full(step);
      const Run<int, 2> note = notes_->tiles[key_ring_.stage(step)];
      const TileNote tile{shuffle(note.x[0], 0)};
      const uint32_t round = previous.last() ? rounds : rounds - 1;
      if (previous.last() && tile.word != kEnd) query_ring_.await_full(round);
      if (step > 0) value_ring_.await_full(step - 1);
      const auto values = values_[value_ring_.stage(step - 1)];
      if (C::kRaggedKeys && previous.word != kBlank) values.clear_from(previous_count, group);

      pin(sums);
      pin(weights);
      take_turn(group);
      wgmma_begin();
      queries_[query_ring_.stage(round)].multiply(scores, group * kGroupRows, keys_[key_ring_.stage(step)]);
      wgmma_commit();
      wgmma_discard_if(step == 0);
      values.accumulate(sums, weights);
      wgmma_commit();
      pass_turn(group);

      wgmma_wait<1>();
      pin(scores);
      key_ring_.release(step);
      if (tile.last()) query_ring_.release(round);
      if (previous.last()) {
        wgmma_wait<0>();
        pin(sums);
        if (previous.word == kBlank) clear(sums);
        if (step > 0) write(notes_->work[(round - 1) % kWorkNotes], softmax, sums);
        if (tile.word == kEnd) break;
        const QueryWork<C>& work = notes_->work[round % kWorkNotes];
        softmax = Softmax<C>(a_, work.sequence, work.block, first_wave_row());
        clear(sums);
        ++rounds;
      }
      // The branch also keeps the assembler from moving the wait that follows above the softmax.
      if (tile.exists()) softmax.weigh(a_, scores, tile.tile() * C::kStreamRows, tile.partial());
      wgmma_wait<0>();
      pin(sums);
      if (step > 0) value_ring_.release(step - 1);
      pack_tiles<T>(weights, scores);
      softmax.shrink(sums);
      previous = tile;
      previous_count = note.x[1];
    }
    if (group == 0) take_turn(group);
  }

 private:
  using T = typename C::Element;
  static constexpr int kStages = 2;
  /// The producer may be two blocks of queries ahead of the one whose scores are next, and the results one behind.
  static constexpr int kWorkNotes = 4;
  /// Notes of no tile: the only one of queries that see no key, and the one after the last.
  static constexpr int kBlank = -2, kEnd = -4;

  struct Notes {
    Run<int, 2> tiles[kStages];  ///< A TileNote, and how many keys remain.
    QueryWork<C> work[kWorkNotes];
  };

  [[nodiscard]] TW_DEVICE int take_item() const {
    if (h_.items_taken == nullptr) return h_.work_items;
    return shuffle(lane_index() == 0 ? h_.resident_blocks + atomic_add(h_.items_taken, 1) : 0, 0);
  }

  template <class Buffers, class Matrix, class Announce>
  static TW_DEVICE void load(const Buffers& ring, const Matrix& panels, const TensorMapWords& map, uint32_t step,
                             const Place& place, Announce announce) {
    ring.await_free(step);
    sync_wave();
    if (lane_index() != 0) return;
    announce();
    barrier_arrive_expecting(ring.full(step), panels.kBytes);
    panels[ring.stage(step)].load(map, ring.full(step), place.row, place.head, place.batch);
  }

  TW_DEVICE void write(const QueryWork<C>& work, const Softmax<C>& softmax,
                       const Tile (&sums)[C::kValueSize / kTileSize]) const {
    float factors[kLaneRows];
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) factors[slot] = softmax.finish(a_, work, first_wave_row(), slot, true);
    store_rows(staging_, a_.out, work.place(a_), sums, factors);
  }

  const HopperArguments& h_;
  const Arguments& a_;
  Panels<T, C::kBlockRows, C::kHeadSize> queries_;
  Panels<T, C::kStreamRows, C::kHeadSize> keys_;
  Panels<T, C::kStreamRows, C::kValueSize> values_;
  Panels<T, C::kBlockRows, kPanelColumns> staging_;
  Ring<C::kQueryStages> query_ring_;
  Ring<kStages> key_ring_;
  Ring<kStages> value_ring_;
  Notes* notes_;
};

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_attention_forward(const HopperArguments& arguments) {
  const hopper::Forward<C> kernel(arguments, shared_memory());
  hopper::specialise([&](int) { kernel.produce(); }, [&](int group) { kernel.consume(group); });
}

}  // namespace tw
