// The tile product without matrix instructions.
#pragma once

#include "dialect/tile.h"

namespace tw {

/// For products whose two operands are both made from a Tile, of [m][k] and of [n][k], by Derived::prepare.
template <class T, class Derived>
struct ProductOfTiles {
  template <bool Transposed>
  static TW_DEVICE auto load_left(const T* matrix, int stride) {
    return Derived::prepare(load_tile<Transposed>(matrix, stride));
  }
  template <bool Transposed>
  static TW_DEVICE auto load_right(const T* matrix, int stride) {
    return load_left<Transposed>(matrix, stride);
  }
  static TW_DEVICE auto to_left(const Tile& tile) { return Derived::prepare(tile); }
};

template <class T>
struct PlainProduct : ProductOfTiles<T, PlainProduct<T>> {
  using Operand = Tile;

  static TW_DEVICE Tile prepare(const Tile& tile) { return tile; }

  static TW_DEVICE Tile to_left(Tile tile) {
    TW_UNROLL
    for (int e = 0; e < kTileElements; ++e) tile.x[e] = to_float(from_float<T>(tile.x[e]));
    return tile;
  }

  static TW_DEVICE void multiply_add(Tile& c, const Tile& left, const Tile& right) {
    // Summing the 16 terms apart keeps the error of a long product that of a blocked sum.
    Tile sum{};
    TW_NO_UNROLL
    for (int part = 0; part < kRowLanes; ++part) {
      TW_UNROLL
      for (int k = 0; k < kLaneColumns; ++k) add_term(sum, left, right, part, k);
    }
    TW_UNROLL
    for (int e = 0; e < kTileElements; ++e) c.x[e] += sum.x[e];
  }

 private:
  /// For the depth that the lanes of one part hold in their column slot `k`.
  static TW_DEVICE void add_term(Tile& sum, const Tile& left, const Tile& right, int part, int k) {
    float a[kLaneRows];
    TW_UNROLL
    for (int m = 0; m < kLaneRows; ++m) {
      a[m] = left.x[tile_element(m, k)];
      if constexpr (kRowLanes > 1) a[m] = shuffle(a[m], lane_holding(tile_row(m), part));
    }
    TW_UNROLL
    for (int n = 0; n < kLaneColumns; ++n) {
      const int slot = n * kLaneRows / kLaneColumns;
      const float b = shuffle(right.x[tile_element(slot, k)], lane_holding(tile_column(tile_element(0, n)), part));
      TW_UNROLL
      for (int m = 0; m < kLaneRows; ++m) sum.x[tile_element(m, n)] = fma(a[m], b, sum.x[tile_element(m, n)]);
    }
  }
};

}  // namespace tw
