// Matrices in shared memory as TMA writes them and wgmma reads them, and the products on them.
#pragma once

#include "hopper/pipeline.h"
#include "tensor_map.h"

namespace tw::hopper {

inline constexpr int kPanelColumns = 64;
inline constexpr uint32_t kPanelRowBytes = 128;

template <int Tiles>
TW_DEVICE void pin(Tile (&tiles)[Tiles]) {
  TW_UNROLL
  for (int n = 0; n < Tiles * kTileElements; ++n) pin(tiles[n / kTileElements].x[n % kTileElements]);
}

template <int Tiles>
TW_DEVICE void pin(PackedTile (&tiles)[Tiles]) {
  TW_UNROLL
  for (int n = 0; n < Tiles * 4; ++n) pin(tiles[n / 4].x[n % 4]);
}

template <class T, int Tiles>
TW_DEVICE void pack_tiles(PackedTile (&packed)[Tiles], const Tile (&tiles)[Tiles]) {
  TW_UNROLL
  for (int n = 0; n < Tiles; ++n) packed[n] = pack_tile<T>(tiles[n]);
}

/// Panels of 128 bytes a row, one after the other, each under the 128-byte swizzle and aligned to 1024 bytes.
template <class T, int Rows, int Width>
struct Panels {
  static constexpr uint32_t kPanelBytes = Rows * kPanelRowBytes;
  static constexpr int kColumns = kPanelRowBytes / sizeof(T);
  static constexpr uint32_t kBytes = Width / kColumns * kPanelBytes;

  uint32_t address;

  /// Takes room for `count` matrices from the front of `shared`.
  static TW_DEVICE Panels take(char*& shared, int count) {
    const Panels first{shared_address(shared)};
    shared += count * kBytes;
    return first;
  }
  TW_DEVICE Panels operator[](uint32_t index) const { return {address + index * kBytes}; }

  TW_DEVICE void load(const TensorMapWords& map, uint32_t barrier, int row, int head, int batch, int column = 0) const {
    TW_UNROLL
    for (int panel = 0; panel < Width / kColumns; ++panel) {
      tma_load(address + panel * kPanelBytes, &map, barrier, column + panel * kColumns, row, head, batch);
    }
  }

  /// The 16 bytes from this column on.
  [[nodiscard]] TW_DEVICE Chunk& chunk(uint32_t row, uint32_t column) const {
    const uint32_t offset =
        column / kColumns * kPanelBytes + row * kPanelRowBytes + ((column / (kColumns / 8) ^ row) & 7) * 16;
    return *reinterpret_cast<Chunk*>(shared_memory() + (address - shared_address(shared_memory()) + offset));
  }

  /// Rows past the end of a sequence may hold anything, and even a weight of zero would keep a NaN.
  /// A whole consuming group calls this, before its own products.
  TW_DEVICE void clear_from(int row, int group) const {
    if (row >= Rows) return;
    TW_NO_UNROLL
    for (row += thread_index() % kGroupThreads / 8; row < Rows; row += kGroupThreads / 8) {
      TW_UNROLL
      for (int column = 0; column < Width; column += kPanelColumns) chunk(row, column + lane_index() % 8 * 8) = {};
    }
    fence_async_proxy();
    named_sync(1 + kConsumers + group, kGroupThreads);
  }

  /// Stores a wave's row of tiles.
  template <int Tiles>
  TW_DEVICE void store(int first_row, const PackedTile (&tiles)[Tiles]) const {
    const uint32_t row = first_row + lane_index() % 16;
    TW_UNROLL
    for (int n = 0; n < Tiles; ++n) {
      store_matrices(
          address + n / 4 * kPanelBytes + row * kPanelRowBytes + ((n % 4 * 32 + lane_index() / 16 * 16) ^ row % 8 * 16),
          tiles[n]);
    }
  }

  /// Of 32 bytes of columns, for the rows from `row` on.
  [[nodiscard]] TW_DEVICE uint64_t columns(int step, int row = 0) const {
    return descriptor(address + row * kPanelRowBytes, step / 4 * kPanelBytes + step % 4 * 32, 16);
  }
  /// Of 16 rows, for the columns from this panel on.
  [[nodiscard]] TW_DEVICE uint64_t rows(int step, int panel = 0) const {
    return descriptor(address + panel * kPanelBytes, step * 16 * kPanelRowBytes, kPanelBytes);
  }

  /// Starts products = 64 rows of this matrix times the rows of `other`.
  template <int OtherRows>
  TW_DEVICE void multiply(Tile (&products)[OtherRows / kTileSize], int first_row,
                          const Panels<T, OtherRows, Width>& other) const {
    TW_UNROLL
    for (int step = 0; step < Width / 16; ++step)
      wgmma<T, OtherRows, false>(products, columns(step, first_row), other.columns(step), step);
  }

  /// Starts sums += weights times this matrix.
  TW_DEVICE void accumulate(Tile (&sums)[Width / kTileSize], const PackedTile (&weights)[Rows / kTileSize]) const {
    constexpr int kAtOnce = Width % 128 == 0 ? 128 : 64;
    TW_UNROLL
    for (int step = 0; step < Rows / 16; ++step) {
      TW_UNROLL
      for (int column = 0; column < Width; column += kAtOnce) {
        wgmma<T, kAtOnce>(sums + column / kTileSize, weights[step], rows(step, column / kPanelColumns));
      }
    }
  }

 private:
  /// Groups of 8 rows lie 1024 bytes apart. The constant `offset` is added last, so that steps share the rest.
  static TW_DEVICE uint64_t descriptor(uint32_t base, uint32_t offset, uint32_t panel_distance) {
    constexpr uint64_t kSwizzledRows = uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
    return kSwizzledRows | (((base & 0x3FFFF) >> 4) + (offset >> 4 | panel_distance >> 4 << 16));
  }
};

}  // namespace tw::hopper
