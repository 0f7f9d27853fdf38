// The tile product on MFMA and WMMA. A Tile is the transpose of their result, so Right is their A and Left their B.
#pragma once

#include "dialect/plain_product.h"

namespace tw {

template <class T>
TW_DEVICE void multiply_add_16_bit(Tile& c, const uint32_t* left, const uint32_t* right) {
  if constexpr (kSame<T, BFloat16>) {
    native::matrix_bf16(c.x, right, left);
  } else {
    native::matrix_f16(c.x, right, left);
  }
}

#if defined(TW_RDNA) && TW_ARCHITECTURE < 0x1200

/// On RDNA 3 a lane holds the whole depth of a row.
template <class T>
struct MatrixProduct {
  using Operand = Words<8>;

  template <bool Transposed>
  static TW_DEVICE Operand load_left(const T* matrix, int stride) {
    return bit_cast<Operand>(load_run<Transposed, kTileSize>(matrix, stride, tile_row(0), 0));
  }

  /// The halves of the wave get alternate rows of the result. Dealing them out so gives each a run of columns.
  template <bool Transposed>
  static TW_DEVICE Operand load_right(const T* matrix, int stride) {
    return bit_cast<Operand>(load_run<Transposed, kTileSize>(matrix, stride, tile_row(0) % 2 * 8 + tile_row(0) / 2, 0));
  }

  static TW_DEVICE Operand to_left(const Tile& tile) {
    const PackedTile own = pack_tile<T>(tile);
    Operand operand;
    TW_UNROLL
    for (int w = 0; w < 4; ++w) {
      const uint32_t other = shuffle_xor(own.x[w], kPartStep);
      operand.x[w] = row_part() == 0 ? own.x[w] : other;
      operand.x[w + 4] = row_part() == 0 ? other : own.x[w];
    }
    return operand;
  }

  static TW_DEVICE void multiply_add(Tile& c, const Operand& left, const Operand& right) {
    multiply_add_16_bit<T>(c, left.x, right.x);
  }
};

#else

/// Both operands are laid out as Tiles. RDNA 4 orders the depth otherwise, which is harmless since both share it.
template <class T>
struct MatrixProduct {
  using Operand = PackedTile;

  template <bool Transposed>
  static TW_DEVICE Operand load_left(const T* matrix, int stride) {
    return bit_cast<Operand>(load_run<Transposed, kTileElements>(matrix, stride, tile_row(0), tile_column(0)));
  }
  template <bool Transposed>
  static TW_DEVICE Operand load_right(const T* matrix, int stride) {
    return load_left<Transposed>(matrix, stride);
  }
  static TW_DEVICE Operand to_left(const Tile& tile) { return pack_tile<T>(tile); }

  static TW_DEVICE void multiply_add(Tile& c, const Operand& left, const Operand& right) {
    multiply_add_16_bit<T>(c, left.x, right.x);
  }
};

#endif

#ifdef TW_CDNA

template <class T>
struct FloatProduct : ProductOfTiles<T, FloatProduct<T>> {
  using Operand = Tile;
  static constexpr bool kNarrow = kSame<T, Tf32> && TW_ARCHITECTURE == 0x942;

  static TW_DEVICE Tile prepare(const Tile& tile) { return kNarrow ? round_to_tf32(tile) : tile; }

  static TW_DEVICE void multiply_add(Tile& c, const Tile& left, const Tile& right) {
    const auto a = bit_cast<Words<4>>(right);
    const auto b = bit_cast<Words<4>>(left);
#if TW_ARCHITECTURE == 0x942
    if constexpr (kNarrow) {
      native::matrix_tf32(c.x, a.x, b.x);
      native::matrix_tf32(c.x, a.x + 2, b.x + 2);
      return;
    }
#endif
    TW_UNROLL
    for (int step = 0; step < 4; ++step) native::matrix_f32(c.x, a.x + step, b.x + step);
  }
};

#else

template <class T>
using FloatProduct = PlainProduct<T>;

#endif

template <>
struct MatrixProduct<float> : FloatProduct<float> {};

template <>
struct MatrixProduct<Tf32> : FloatProduct<Tf32> {};

}  // namespace tw
