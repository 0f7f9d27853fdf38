// Constants as values, and loops over tiles that must stay in registers.
#pragma once

#include "dialect/dialect.h"

namespace tw {

template <bool Value>
struct Flag {
  static constexpr bool kValue = Value;
};

template <int Value>
struct Size {
  static constexpr int kValue = Value;
};

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

/// Compiles `body` twice, once for each value.
template <class Body>
TW_DEVICE void with_flag(bool value, Body body) {
  if (value) {
    body(Flag<true>{});
  } else {
    body(Flag<false>{});
  }
}

template <int Tiles>
TW_DEVICE void clear(Tile (&tiles)[Tiles]) {
  TW_UNROLL
  for (int n = 0; n < Tiles; ++n) tiles[n] = {};
}

/// Calls `visit(tile, column slot, column)` for each of a lane's columns in a row of tiles.
template <int Tiles, class Visitor>
TW_DEVICE void for_each_column(Visitor visit) {
  TW_UNROLL
  for (int n = 0; n < Tiles; ++n) {
    TW_UNROLL
    for (int slot = 0; slot < kLaneColumns; ++slot) visit(n, slot, n * kTileSize + tile_column(tile_element(0, slot)));
  }
}

}  // namespace tw
