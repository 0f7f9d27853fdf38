// How the one-pass backward kernel adds to the queries' gradient, by atomics on fp32 sums.
//
// That product needs both groups' score gradients, so it runs a step late: the groups then need not keep in step, and
// one's softmax hides under the other's products.
#pragma once

#include "attention/gradient.h"
#include "hopper/panels.h"

namespace tw {
namespace hopper {

/// A tile's sums are one or two pieces of 64 x 64, each in the order of a group's registers, so that accesses coalesce.
template <class C>
class QuerySums {
 public:
  static constexpr int kPanels = C::kHeadSize / kPanelColumns;
  static constexpr int kPieces = kPanels * C::kStreamRows / kGroupRows;
  static constexpr int kRuns = kGroupRows * kPanelColumns / kGroupThreads / 4;

  /// `tile` is the head times the slots, plus the slot.
  static TW_DEVICE float* run(float* sums, int tile, int piece, int index) {
    return sums +
           (((int64_t{tile} * kPieces + piece) * kRuns + index) * kGroupThreads + thread_index() % kGroupThreads) * 4;
  }

  /// Takes its matrices from the front of `shared`. `make_barriers` follows.
  TW_DEVICE explicit QuerySums(char*& shared) : gradients_(Gradients::take(shared, C::kSumsQueries ? kStages : 0)) {}

  TW_DEVICE void make_barriers(const char* shared) {
    stored_ = shared_address(shared);
    if (!C::kSumsQueries || thread_index() != 0) return;
    for (int stage = 0; stage < kStages; ++stage) barrier_init(stored_ + 8 * stage, kConsumers * kGroupWaves);
  }

  TW_DEVICE void await_shared(uint32_t step) const { barrier_wait(stored_ + step % kStages * 8, step / kStages & 1); }

  /// Stores a wave's score gradients, once those of the step before are complete.
  TW_DEVICE void share(uint32_t step, const PackedTile (&gradients)[C::kStreamRows / kTileSize]) const {
    if (step > 0) await_shared(step - 1);
    gradients_[step % kStages].store(first_wave_row(), gradients);
    fence_async_proxy();
    sync_wave();
    if (lane_index() == 0) barrier_arrive(stored_ + step % kStages * 8);
  }

  /// The groups take a piece each, or if there is only one, every other step.
  template <class Keys>
  TW_DEVICE void add(float* all_sums, int tile, uint32_t step, int group, const Keys& keys) const {
    static_assert(kPieces <= kConsumers);
    const int piece = static_cast<int>(step + group) % kConsumers;
    if (piece >= kPieces) return;
    Tile sums[kPanelColumns / kTileSize];
    wgmma_begin();
    TW_UNROLL
    for (int depth = 0; depth < C::kBlockRows / 16; ++depth) {
      wgmma<T, kPanelColumns, true>(sums, gradients_[step % kStages].rows(depth, piece / kPanels),
                                    keys.rows(depth, piece % kPanels), depth);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    TW_UNROLL
    for (int n = 0; n < kRuns; ++n) atomic_add_four(run(all_sums, tile, piece, n), sums[n / 2].x + n % 2 * 4);
  }

 private:
  using T = typename C::Element;
  using Gradients = Panels<T, C::kBlockRows, C::kStreamRows>;
  /// A group that has seen the other store step n's score gradients knows that it is done with step n - 2's.
  static constexpr int kStages = 3;

  Gradients gradients_;
  uint32_t stored_ = 0;
};

}  // namespace hopper

/// Rounds the sums into the queries' gradient. A block is one group, and takes one tile.
template <class C>
TW_DEVICE void hopper_write_query_gradient(const HopperArguments& arguments) {
  using Sums = hopper::QuerySums<C>;
  const Arguments& a = arguments.attention;
  int head = block_index();
  const Slot slot(a.rows, a.query_offsets, a.sequences, take_digit(head, a.rows.slots));
  const Sequence sequence(a, slot.sequence);
  const RowBlock<1> block(sequence, head, slot.tile, C::kStreamRows);
  if (block.rows <= 0) return;
  Tile sums[Sums::kPieces][hopper::kPanelColumns / kTileSize];
  TW_UNROLL
  for (int n = 0; n < Sums::kPieces * Sums::kRuns; ++n) {
    const auto run = *reinterpret_cast<const Run<float, 4>*>(
        Sums::run(arguments.query_sums, block_index(), n / Sums::kRuns, n % Sums::kRuns));
    TW_UNROLL
    for (int e = 0; e < 4; ++e) sums[n / Sums::kRuns][n % Sums::kRuns / 2].x[n % 2 * 4 + e] = run.x[e];
  }
  TW_UNROLL
  for (int piece = 0; piece < Sums::kPieces; ++piece) {
    write_query_gradient<C>(a, sequence, block, sums[piece],
                            piece / Sums::kPanels * hopper::kGroupRows + thread_index() / kWaveSize * kTileSize,
                            piece % Sums::kPanels * hopper::kPanelColumns);
  }
}

}  // namespace tw
