// Stores a wave's 16 rows of results in whole lines of 128 bytes, by way of its own rows of a panel in shared memory.
#pragma once

#include "attention/work.h"
#include "hopper/panels.h"

namespace tw::hopper {

/// `place` is that of the block's first row. A factor of zero gives zeros whatever the row holds.
template <class T, int Rows, int Width, int Tiles>
TW_DEVICE void store_rows(const Panels<T, Rows, Width>& staging, const RowTensor& tensor, const Place& place,
                          const Tile (&sums)[Tiles], const float (&factors)[kLaneRows]) {
  constexpr int kPanelTiles = kPanelColumns / kTileSize;
  const int first_row = first_wave_row() + lane_index() / 8;
  const int first_column = lane_index() % 8 * 8;
  char* first = row_at(tensor, place.batch, place.head, place.row + first_row) + first_column * sizeof(T);
  TW_UNROLL
  for (int panel = 0; panel < Tiles / kPanelTiles; ++panel) {
    PackedTile packed[kPanelTiles];
    TW_UNROLL
    for (int n = 0; n < 4 * kPanelTiles; ++n) {
      const float* pair = sums[panel * kPanelTiles + n / 4].x + n % 4 * 2;
      const float factor = factors[n % 2];
      packed[n / 4].x[n % 4] = factor == 0 ? 0 : pack_pair<T>(pair[0] * factor, pair[1] * factor);
    }
    sync_wave();
    staging.store(first_wave_row(), packed);
    sync_wave();
    TW_UNROLL
    for (int row = 0; row < kTileSize; row += 4) {
      const Chunk chunk = staging.chunk(first_row + row, first_column);
      if (first_row + row < place.count && panel * kPanelColumns + first_column < tensor.width)
        *reinterpret_cast<Chunk*>(first + row * tensor.position_step + panel * kPanelRowBytes) = chunk;
    }
  }
}

}  // namespace tw::hopper
