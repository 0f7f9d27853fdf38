// The part of a grouped product's Form that does not depend on the weights: its tiles, its input rows and its epilogue.
#pragma once

#include "hopper/matmul_pipeline.h"
#include "matmul/row_scales.h"

namespace tw::hopper {

/// A step takes 128 bytes of each input row, whose elements are of type T.
template <class C, class T>
struct InputRows {
  using Arguments = MappedArguments<ProductArguments>;
  static constexpr bool kGathers = C::kGathersLeft;
  static constexpr int kStages = C::kStages;
  static constexpr int kDepth = kPanelRowBytes / sizeof(T);
  static constexpr int kSumsPerResult = kPairsColumns<C> ? 2 : 1;
  /// Then the weights of a group's gates lie in two places.
  static constexpr bool kHalves = kPairsColumns<C> && C::kLayout == kConcatenated;

  const Arguments& h;
  Panels<T, kMatmulRows, kDepth> inputs;

  TW_DEVICE InputRows(const Arguments& arguments, char*& shared)
      : h(arguments), inputs(decltype(inputs)::take(shared, kStages)) {}

  [[nodiscard]] TW_DEVICE MatmulTile tile(int number) const {
    const TilePlace place = place_in(h.a.grid, number);
    RowTile pairs{0, place.down * kMatmulRows, minimum(h.a.groups.pairs - place.down * kMatmulRows, kMatmulRows)};
    if constexpr (C::kGrouping == kFromSort) pairs = find_row_tile<kMatmulRows>(h.a.groups, place.down);
    return {pairs, 0, place.across * (C::kColumns / kSumsPerResult),
            pairs.rows > 0 ? ceil_div(h.a.weights.depth, kDepth) : -1};
  }

  /// Spare rows repeat the last real one.
  TW_DEVICE void find_slots(const MatmulTile& tile, Slot* slots) const {
    TW_UNROLL
    for (int row = 0; row < kMatmulRows; row += kWaveSize) {
      const int position = tile.pairs.first + minimum(row + lane_index(), tile.pairs.rows - 1);
      slots[row + lane_index()] =
          C::kGrouping == kFromSort ? h.a.groups.slots[position] : slot_of(h.a.groups, position);
    }
  }

  static TW_DEVICE bool is_tall(const MatmulTile& tile) { return shuffle(tile.pairs.rows, 0) > kGroupRows; }

  /// The column of the weights that is a tile's column `within`.
  [[nodiscard]] TW_DEVICE int weight_column(const MatmulTile& tile, int within) const {
    constexpr int kHalf = C::kColumns / 2;
    return kHalves ? tile.column + within % kHalf + within / kHalf * h.a.columns
                   : tile.column * kSumsPerResult + within;
  }

  /// Also announces the bytes of weights that follow.
  TW_DEVICE void copy_inputs(const MatmulTile& tile, int step, uint32_t stage, uint32_t barrier,
                             uint32_t weight_bytes) const {
    barrier_arrive_expecting(barrier, weight_bytes + (kGathers ? 0 : inputs.kBytes));
    if (!kGathers) inputs[stage].load(h.left, barrier, tile.pairs.first, 0, 0, step * kDepth);
  }

  /// Each wave has 32 rows of each half, so that a short tile halves the work of both.
  class Gatherer {
   public:
    TW_DEVICE Gatherer(const InputRows& form, const MatmulTile& tile, const Slot* slots, int wave)
        : first_row_(wave * kWaveSize), halves_(is_tall(tile) ? 2 : 1) {
      TW_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = half * kGroupRows + first_row_ + lane_index();
        rows_[half] = row < tile.pairs.rows ? row_number(form.h.a.input.order, tile.pairs.first + row, slots[row]) : -1;
      }
    }

    TW_DEVICE void copy(const InputRows& form, int step, uint32_t stage) const {
      TW_NO_UNROLL
      for (int half = 0; half < halves_; ++half) {
        gather_rows(form.inputs[stage], half * kGroupRows + first_row_, form.h.a.input, half == 0 ? rows_[0] : rows_[1],
                    step * kDepth);
      }
    }

   private:
    int first_row_;
    int halves_;
    int rows_[2];
  };

  /// `column` is the group's first. With kHalves, the second half of its sums are the gates' second inputs.
  template <int Columns>
  TW_DEVICE void finish_strips(const GroupSums<Columns>& sums, const MatmulTile& tile, int column, const Slot* slots,
                               float* staging) const {
    constexpr int kTiles = Columns / kTileSize;
    constexpr int kStrip = C::kStripTiles;
    TW_UNROLL
    for (int n = 0; n < 2 * kTiles / kStrip; ++n) {
      const int half = n / (kTiles / kStrip);
      const int first = n % (kTiles / kStrip) * kStrip;
      Tile strip[kStrip];
      TW_UNROLL
      for (int m = 0; m < kStrip; ++m)
        strip[m] =
            sums.tiles[half][kHalves ? m / (kStrip / 2) * (kTiles / 2) + first / 2 + m % (kStrip / 2) : first + m];
      finish_scaled(tile, sums.row(half), column + first * kTileSize / kSumsPerResult, slots, strip, staging);
    }
  }

  template <int Tiles>
  TW_DEVICE void finish_scaled(const MatmulTile& tile, int row, int column, const Slot* slots, Tile (&sums)[Tiles],
                               float* staging) const {
    const Strip strip{tile.pairs.expert, tile.pairs.first + row, tile.pairs.rows - row, slots + row, column};
    if constexpr (C::kHasRowScales) scale_strip<C>(h.a, strip, sums);
    finish_strip<C>(h.a, strip, sums, staging);
  }
};

}  // namespace tw::hopper
