// The operands of Hopper's attention products: 16-bit matrices as they are, or with C::kSplit fp32 ones in two parts.
//
// A split row is a power of two times the sum of a high and a low fp16 part, which lie side by side. Three products of
// parts give fp32 accuracy, as long as each tile's result joins an ordinary sum: tensor cores truncate as they add.
#pragma once

#include "attention/pairs.h"
#include "attention/split_scale.h"
#include "hopper/panels.h"

namespace tw::hopper {

/// A wave's row of tiles as the left operand of a product.
template <class C, int Tiles, bool Split = C::kSplit>
struct Weights {
  PackedTile packed[Tiles];

  TW_DEVICE Weights(const Tile (&tiles)[Tiles], const float* /*scales*/) {
    pack_tiles<typename C::Element>(packed, tiles);
    pin(packed);
  }
};

/// Calls `visit(element, row slot, scale)` with the scale of each element's column.
template <int Tiles, class Visitor>
TW_DEVICE void with_column_scales(Tile (&tiles)[Tiles], const float* scales, Visitor visit) {
  for_each_column<Tiles>([&](int n, int column_slot, int column) {
    const float scale = reinterpret_cast<const Run<float, 2>*>(scales + column - column_slot % 2)->x[column_slot % 2];
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) visit(tiles[n].x[tile_element(slot, column_slot)], slot, scale);
  });
}

template <class C, int Tiles>
struct Weights<C, Tiles, true> {
  PackedTile high[Tiles];
  PackedTile low[Tiles];
  float scale[kLaneRows];

  /// The weights take over the `scales` of the rows that they will multiply, and are then scaled row by row.
  TW_DEVICE Weights(Tile (&tiles)[Tiles], const float* scales) {
    float most[kLaneRows] = {};
    with_column_scales(tiles, scales, [&](float& x, int slot, float column_scale) {
      x *= column_scale;
      most[slot] = max_number(most[slot], abs(x));
    });
    TW_UNROLL
    for (int slot = 0; slot < kLaneRows; ++slot) {
      const SplitScale split(row_max(most[slot]));
      scale[slot] = split.scale;
      TW_UNROLL
      for (int n = 0; n < 2 * Tiles; ++n) {
        const int word = n % 2 * 2 + slot;
        split.apply(tiles[n / 2].x + 2 * word, high[n / 2].x[word], low[n / 2].x[word]);
      }
    }
    pin(high);
    pin(low);
  }
};

template <class C, int Rows, int Width, bool Split = C::kSplit>
struct Matrix {
  using Storage = Panels<typename C::Element, Rows, Width>;
  Storage panels;

  /// Starts products = 64 of these rows times the rows of `other`.
  template <int OtherRows>
  TW_DEVICE void multiply(Tile (&products)[OtherRows / kTileSize], int first_row,
                          const Matrix<C, OtherRows, Width>& other) const {
    panels.multiply(products, first_row, other.panels);
  }

  /// sums += weights times this matrix. They are complete after the next wait.
  TW_DEVICE void accumulate(Tile (&sums)[Width / kTileSize], const Weights<C, Rows / kTileSize>& weights) const {
    pin(sums);
    wgmma_begin();
    panels.accumulate(sums, weights.packed);
    wgmma_commit();
  }
};

template <class C, int Rows, int Width>
struct Matrix<C, Rows, Width, true> {
  using Storage = Panels<Float16, Rows, 2 * Width>;
  Storage panels;

  /// Small terms go first, in the same order whichever side the queries are on, so that every pass sees the same
  /// scores.
  template <int OtherRows>
  TW_DEVICE void multiply(Tile (&products)[OtherRows / kTileSize], int first_row,
                          const Matrix<C, OtherRows, Width>& other) const {
    constexpr int kSteps = Width / 16;
    constexpr int kOwnLowTerm = C::kFindsKeys || C::kFindsValues ? 1 : 0;
    TW_UNROLL
    for (int n = 0; n < 3 * kSteps; ++n) {
      const int term = n / kSteps;
      wgmma<Float16, OtherRows, false>(products,
                                       panels.columns(n % kSteps + (term == kOwnLowTerm ? kSteps : 0), first_row),
                                       other.panels.columns(n % kSteps + (term == 1 - kOwnLowTerm ? kSteps : 0)), n);
    }
  }

  TW_DEVICE void accumulate(Tile (&sums)[Width / kTileSize], const Weights<C, Rows / kTileSize>& weights) const {
    constexpr int kSteps = Rows / 16;
    constexpr int kTiles = Width / kTileSize;
    Tile part[kTiles];
    clear(part);
    pin(part);
    wgmma_begin();
    TW_UNROLL
    for (int n = 0; n < 3 * kSteps; ++n) {
      const int term = n / kSteps;
      wgmma<Float16, Width>(part, (term == 0 ? weights.low : weights.high)[n % kSteps],
                            panels.rows(n % kSteps, term == 1 ? Width / kPanelColumns : 0));
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(part);
    TW_UNROLL
    for (int n = 0; n < kTiles; ++n) {
      TW_UNROLL
      for (int e = 0; e < kTileElements; ++e)
        sums[n].x[e] = fma(part[n].x[e], weights.scale[row_slot(e)], sums[n].x[e]);
    }
  }
};

}  // namespace tw::hopper
