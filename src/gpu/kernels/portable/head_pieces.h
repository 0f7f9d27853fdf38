// A head that is too wide for shared memory passes through it in pieces of C::kPieceWidth columns. The block's own rows
// then load again for each streamed tile, and sums keep their order, so the bits are those of a whole head.
#pragma once

#include "portable/shared_rows.h"

namespace tw {

template <class C, int Width>
struct Head {
  static constexpr bool kInPieces = Width > C::kPieceWidth;
  static constexpr int kHeld = kInPieces ? C::kPieceWidth : Width;
  using Own = SharedRows<C, C::kBlockRows, kHeld>;
  using Streamed = SharedRows<C, C::kStreamRows, kHeld>;

  /// `own.multiply`, over the whole head. `streamed` holds its first piece, and `load_own(column)` and
  /// `load_streamed(column)` start to load others. The whole block calls this.
  template <int M, int N, class LoadOwn, class LoadStreamed>
  static TW_DEVICE void multiply(Tile (&products)[M][N], const Own& own, int first_row, const Streamed& streamed,
                                 LoadOwn load_own, LoadStreamed load_streamed) {
    if constexpr (kInPieces) {
      TW_UNROLL
      for (int m = 0; m < M; ++m) clear(products[m]);
      TW_NO_UNROLL
      for (int column = 0; column < Width; column += kHeld) {
        replace([&] {
          load_own(column);
          if (column > 0) load_streamed(column);
        });
        own.add_products(products, first_row, streamed);
      }
    } else {
      own.multiply(products, first_row, streamed);
    }
  }

  /// `streamed.accumulate`, likewise.
  template <int M, int Columns, int N, class LoadStreamed>
  static TW_DEVICE void accumulate(Tile (&sums)[M][Columns], const Tile (&weights)[M][N], const Streamed& streamed,
                                   int first_column, LoadStreamed load_streamed) {
    if constexpr (kInPieces) {
      TW_UNROLL
      for (int done = 0; done < Columns; done += kHeld / kTileSize) {
        replace([&] { load_streamed(first_column + done * kTileSize); });
        streamed.accumulate(sums, weights, 0, done);
      }
    } else {
      streamed.accumulate(sums, weights, first_column);
    }
  }

 private:
  template <class Load>
  static TW_DEVICE void replace(Load load) {
    sync_block();
    load();
    commit_copies();
    await_loads();
  }
};

}  // namespace tw
