// The tile product on XMX. A Tile is the transpose of its result, so Right is its A and Left its B.
//
// A wave has 16 lanes, and lane m holds all of row m of both a Tile and a Left.
#pragma once

#include "dialect/plain_product.h"

namespace tw {

#if TW_ARCHITECTURE < 2

template <class T>
using MatrixProduct = PlainProduct<T>;

#else

template <class T>
struct MatrixProduct {
  using Operand = Run<T, kTileSize>;

  template <bool Transposed>
  static TW_DEVICE Operand load_left(const T* matrix, int stride) {
    return load_run<Transposed, kTileSize>(matrix, stride, lane_index(), 0);
  }

  /// Lane k holds depth k of every row.
  template <bool Transposed>
  static TW_DEVICE Operand load_right(const T* matrix, int stride) {
    return load_left<!Transposed>(matrix, stride);
  }

  static TW_DEVICE Operand to_left(const Tile& tile) { return bit_cast<Operand>(pack_tile<T>(tile)); }

  static TW_DEVICE void multiply_add(Tile& c, const Operand& left, const Operand& right) {
    TW_UNROLL
    for (int n = 0; n < kTileSize; n += 8) {
      if constexpr (kSame<T, BFloat16>) {
        native::dpas_bf16(c.x + n, right.x + n, left.x);
      } else {
        native::dpas_f16(c.x + n, right.x + n, left.x);
      }
    }
  }
};

template <>
struct MatrixProduct<float> : PlainProduct<float> {};

template <>
struct MatrixProduct<Tf32> {
  using Operand = Tile;

  template <bool Transposed>
  static TW_DEVICE Tile load_left(const Tf32* matrix, int stride) {
    return round_to_tf32(load_tile<Transposed>(matrix, stride));
  }

  /// The instruction takes a depth of 8, so half the wave holds its even rows and half its odd ones.
  template <bool Transposed>
  static TW_DEVICE Tile load_right(const Tf32* matrix, int stride) {
    Tile operand;
    TW_UNROLL
    for (int e = 0; e < kTileElements; ++e) {
      const int row = e % 8 * 2 + lane_index() / 8;
      const int depth = e / 8 * 8 + lane_index() % 8;
      operand.x[e] = matrix[Transposed ? depth * stride + row : row * stride + depth].value;
    }
    return round_to_tf32(operand);
  }

  static TW_DEVICE Tile to_left(const Tile& tile) { return round_to_tf32(tile); }

  static TW_DEVICE void multiply_add(Tile& c, const Tile& left, const Tile& right) {
    TW_UNROLL
    for (int depth = 0; depth < kTileSize; depth += 8) {
      native::dpas_tf32(c.x, right.x + depth, left.x + depth);
      native::dpas_tf32(c.x + 8, right.x + depth + 4, left.x + depth);
    }
  }
};

#endif

}  // namespace tw
