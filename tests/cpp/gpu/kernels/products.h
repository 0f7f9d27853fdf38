// One wave finds D = C + A B^T for A [16][depth] and B [16][depth], by each way of making the operands.
#include "dialect/dialect.h"

namespace tw {

struct Arguments {
  const float* a;
  const float* b;
  const float* c;
  float* d;  ///< [3][16][16]
  int64_t depth;
};

TW_KERNEL(products, kWaveSize, 1)(const TW_GRID_CONSTANT Arguments p) {
  constexpr int kStride = 16 + 16 / sizeof(T);
  auto* matrices = reinterpret_cast<T(*)[16][kStride]>(shared_memory());
  Tile sums[3];
  TW_UNROLL
  for (int e = 0; e < 3 * kTileElements; ++e) {
    const int own = e % kTileElements;
    sums[e / kTileElements].x[own] = p.c[tile_row(row_slot(own)) * 16 + tile_column(own)];
  }
  for (int first = 0; first < p.depth; first += 16) {
    sync_wave();
    for (int n = lane_index(); n < 256; n += kWaveSize) {
      const int row = n / 16;
      const int k = n % 16;
      matrices[0][row][k] = matrices[1][k][row] = from_float<T>(p.a[row * p.depth + first + k]);
      matrices[2][row][k] = matrices[3][k][row] = from_float<T>(p.b[row * p.depth + first + k]);
    }
    sync_wave();
    Tile held;
    TW_UNROLL
    for (int e = 0; e < kTileElements; ++e) held.x[e] = p.a[tile_row(row_slot(e)) * p.depth + first + tile_column(e)];
    multiply_add(sums[0], load_left<T>(matrices[0], kStride), load_right_transposed<T>(matrices[3], kStride));
    multiply_add(sums[1], load_left_transposed<T>(matrices[1], kStride), load_right<T>(matrices[2], kStride));
    multiply_add(sums[2], to_left<T>(held), load_right<T>(matrices[2], kStride));
  }
  TW_UNROLL
  for (int e = 0; e < 3 * kTileElements; ++e) {
    const int own = e % kTileElements;
    p.d[e / kTileElements * 256 + tile_row(row_slot(own)) * 16 + tile_column(own)] = sums[e / kTileElements].x[own];
  }
}

}  // namespace tw
