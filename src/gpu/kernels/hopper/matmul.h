// Grouped products and sums of outer products of 16-bit matrices, in tiles of 128 rows by C::kColumns.
#pragma once

#include "hopper/matmul_rows.h"

namespace tw {
namespace hopper {

inline constexpr int kStepDepth = 64;

template <class C>
struct ProductForm : InputRows<C, typename C::Element> {
  using T = typename C::Element;
  using Base = InputRows<C, T>;
  using Sums = GroupSums<C::kColumns>;
  static constexpr bool kAlternates = true;
  static constexpr int kStagingFloats = StagedSums<C::kStripTiles>::kFloats;

  Panels<T, C::kAlongDepth ? C::kColumns : kStepDepth, C::kAlongDepth ? kStepDepth : C::kColumns> weights;

  TW_DEVICE ProductForm(const typename Base::Arguments& arguments, char*& shared)
      : Base(arguments, shared), weights(decltype(weights)::take(shared, C::kStages)) {}

  TW_DEVICE void copy_tensors(const MatmulTile& tile, int step, uint32_t stage, uint32_t barrier) const {
    this->copy_inputs(tile, step, stage, barrier, weights.kBytes);
    constexpr int kPiece = C::kAlongDepth ? C::kColumns / 2 : kPanelColumns;
    TW_UNROLL
    for (int first = 0; first < C::kColumns; first += kPiece) {
      const int column = this->weight_column(tile, first);
      const int depth = step * kStepDepth;
      tma_load(weights[stage].address + first * kPanelRowBytes, &this->h.right, barrier,
               C::kAlongDepth ? depth : column, C::kAlongDepth ? column : depth, tile.pairs.expert, 0);
    }
  }

  static TW_DEVICE Sums begin(const MatmulTile& /*tile*/, const Slot* /*slots*/, int /*group*/) { return {}; }

  template <bool Tall>
  TW_DEVICE void multiply(Sums& sums, const MatmulTile& /*tile*/, int /*step*/, uint32_t stage, int /*group*/) const {
    wgmma_begin();
    TW_UNROLL
    for (int k = 0; k < kStepDepth / 16; ++k) {
      TW_UNROLL
      for (int half = 0; half < (Tall ? 2 : 1); ++half) {
        wgmma<T, C::kColumns, false, !C::kAlongDepth>(
            sums.tiles[half], this->inputs[stage].columns(k, half * kGroupRows),
            C::kAlongDepth ? weights[stage].columns(k) : weights[stage].rows(k), 1);
      }
    }
    wgmma_commit();
  }

  TW_DEVICE void finish(const Sums& sums, const MatmulTile& tile, const Slot* slots, float* staging,
                        int /*group*/) const {
    this->finish_strips(sums, tile, tile.column, slots, staging);
  }
};

/// The depth is an expert's pairs.
template <class C>
struct OuterProductForm {
  using T = typename C::Element;
  using Arguments = MappedArguments<OuterProductArguments>;
  using Sums = GroupSums<C::kColumns>;
  static constexpr bool kAlternates = true;
  static constexpr bool kGathers = C::kGathersLeft || C::kGathersRight;
  static constexpr int kStages = C::kStages;
  static constexpr int kStagingFloats = StagedSums<C::kStripTiles>::kFloats;

  const Arguments& h;
  Panels<T, kStepDepth, kMatmulRows> left;
  Panels<T, kStepDepth, C::kColumns> right;

  TW_DEVICE OuterProductForm(const Arguments& arguments, char*& shared)
      : h(arguments), left(decltype(left)::take(shared, kStages)), right(decltype(right)::take(shared, kStages)) {}

  [[nodiscard]] TW_DEVICE MatmulTile tile(int number) const {
    const int tiles = h.a.grid.down * h.a.grid.across;
    const int expert = number / tiles;
    const TilePlace place = place_in(h.a.grid, number - expert * tiles);
    const int first = h.a.groups.offsets[expert];
    const int pairs = h.a.groups.offsets[expert + 1] - first;
    return {{expert, first, pairs}, place.down * kMatmulRows, place.across * C::kColumns, ceil_div(pairs, kStepDepth)};
  }

  static TW_DEVICE void find_slots(const MatmulTile& /*tile*/, Slot* /*slots*/) {}
  static TW_DEVICE bool is_tall(const MatmulTile& /*tile*/) { return true; }

  TW_DEVICE void copy_tensors(const MatmulTile& tile, int step, uint32_t stage, uint32_t barrier) const {
    barrier_arrive_expecting(barrier, (C::kGathersLeft ? 0 : left.kBytes) + (C::kGathersRight ? 0 : right.kBytes));
    const int position = tile.pairs.first + step * kStepDepth;
    if (!C::kGathersLeft) left[stage].load(h.left, barrier, position, 0, 0, tile.row);
    if (!C::kGathersRight) right[stage].load(h.right, barrier, position, 0, 0, tile.column);
  }

  /// Each lane looks its pair up a step ahead.
  class Gatherer {
   public:
    TW_DEVICE Gatherer(const OuterProductForm& form, const MatmulTile& tile, const Slot* /*slots*/, int wave)
        : tile_(tile), first_row_(wave * kWaveSize), position_(tile.pairs.first + first_row_ + lane_index()) {
      look_up(form);
    }

    TW_DEVICE void copy(const OuterProductForm& form, int /*step*/, uint32_t stage) {
      const auto row_in = [&](const tw::Matrix& matrix) {
        return slot_.pair < 0 ? -1 : row_number(matrix.order, position_, slot_);
      };
      if (C::kGathersLeft) gather_rows(form.left[stage], first_row_, form.h.a.left, row_in(form.h.a.left), tile_.row);
      if (C::kGathersRight)
        gather_rows(form.right[stage], first_row_, form.h.a.right, row_in(form.h.a.right), tile_.column);
      position_ += kStepDepth;
      look_up(form);
    }

   private:
    TW_DEVICE void look_up(const OuterProductForm& form) {
      slot_.pair = -1;
      if (position_ < tile_.pairs.first + tile_.pairs.rows) slot_ = form.h.a.groups.slots[position_];
    }

    const MatmulTile& tile_;
    int first_row_;
    int position_;
    Slot slot_{};
  };

  static TW_DEVICE Sums begin(const MatmulTile& /*tile*/, const Slot* /*slots*/, int /*group*/) { return {}; }

  template <bool Tall>
  TW_DEVICE void multiply(Sums& sums, const MatmulTile& tile, int step, uint32_t stage, int group) const {
    // A tensor copy reaches into the next expert's rows.
    const int pairs = shuffle(tile.pairs.rows, 0) - step * kStepDepth;
    if (!C::kGathersLeft) left[stage].clear_from(pairs, group);
    if (!C::kGathersRight) right[stage].clear_from(pairs, group);
    wgmma_begin();
    TW_UNROLL
    for (int n = 0; n < 2 * kStepDepth / 16; ++n)
      wgmma<T, C::kColumns, true>(sums.tiles[n % 2], left[stage].rows(n / 2, n % 2), right[stage].rows(n / 2), 1);
    wgmma_commit();
  }

  TW_DEVICE void finish(const Sums& sums, const MatmulTile& tile, const Slot* /*slots*/, float* staging,
                        int /*group*/) const {
    constexpr int kStrips = C::kColumns / kTileSize / C::kStripTiles;
    TW_UNROLL
    for (int n = 0; n < 2 * kStrips; ++n) {
      const int first = n % kStrips * C::kStripTiles;
      Tile strip[C::kStripTiles];
      TW_UNROLL
      for (int m = 0; m < C::kStripTiles; ++m) strip[m] = sums.tiles[n / kStrips][first + m];
      store_strip<C>(h.a.out, tile.pairs.expert, tile.row + sums.row(n / kStrips), tile.column + first * kTileSize,
                     strip, staging);
    }
  }
};

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_grouped_product(const MappedArguments<ProductArguments>& arguments) {
  hopper::MatmulPipeline<hopper::ProductForm<C>>(arguments, shared_memory()).run();
}

template <class C>
TW_DEVICE void hopper_sum_outer_products(const MappedArguments<OuterProductArguments>& arguments) {
  hopper::MatmulPipeline<hopper::OuterProductForm<C>>(arguments, shared_memory()).run();
}

}  // namespace tw
