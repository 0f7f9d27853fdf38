// wgmma, as each thread's own share of the result. A product runs as late as it can, at its wait, so a buffer that is
// released too early or a result that is read too early gives wrong numbers.
#pragma once

#include "emulator/barriers.h"

namespace tw::emulator {

/// A matrix descriptor, by the PTX manual.
struct Descriptor {
  uint64_t bits;

  template <class T>
  [[nodiscard]] TW_UNWATCHED const T* address(int outer, int depth, bool depth_major) const {
    expect(bits >> 62 == 1, "only the 128-byte swizzle is modelled");
    const uint32_t start = (bits & 0x3FFF) << 4;
    const uint32_t leading = (bits >> 16 & 0x3FFF) << 4;
    const uint32_t stride = (bits >> 32 & 0x3FFF) << 4;
    const int row = depth_major ? depth : outer;
    const uint32_t along = depth_major ? outer / 64 * leading + outer % 64 * 2 : depth * sizeof(T);
    return reinterpret_cast<const T*>(swizzled(start + row / 8 * stride + row % 8 * 128 + along));
  }

  /// The lanes of a wave share out the chunks of 16 bytes in `count` rows or columns from `first` on.
  template <class T>
  void note_reads(int first, int count, bool depth_major) const {
    for (int n = lane_index(); bits != 0 && n < 2 * count; n += kWaveSize) {
      const T* chunk = depth_major ? address<T>(first + n / 16 * 8, n % 16, true)
                                   : address<T>(first + n / 2, n % 2 * 16 / sizeof(T), false);
      note(Event::ProductRead, chunk, 16);
    }
  }
};

struct PendingProduct {
  void (*run)(const PendingProduct&);
  /// It may read at any time from its start to its wait, so both count.
  void (*note_reads)(const PendingProduct&);
  Tile* d;
  Descriptor a;  ///< Zero if A came from registers.
  Descriptor b;
  float rows[kLaneRows][16];
  bool add;
  bool discarded;
  int group;
};

struct ProductQueue {
  static constexpr int kCapacity = 64;
  PendingProduct products[kCapacity];
  int count;
  int groups;
  bool discarding;

  static ProductQueue& own() {
    static ProductQueue queues[512];
    return queues[thread_index()];
  }

  PendingProduct& push(PendingProduct product) {
    expect(count < kCapacity, "too many products in flight");
    product.group = groups;
    product.discarded = discarding;
    product.note_reads(product);
    return products[count++] = product;
  }
};

/// Tensor cores round their sums towards zero, and keep fewer bits of those of FP8 products.
template <class T>
float truncated(double x) {
  constexpr int kDropped = sizeof(T) == 1 ? 39 : 29;
  return static_cast<float>(__builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) >> kDropped << kDropped));
}

template <class T, int Columns, bool LeftDepthMajor, bool RightDepthMajor>
void note_reads(const PendingProduct& product) {
  if (machine->note == nullptr || product.discarded) return;
  product.a.note_reads<T>(thread_index() % 128 / 32 * 16, 16, LeftDepthMajor);
  product.b.note_reads<T>(0, Columns, RightDepthMajor);
}

template <class T, int Columns, bool LeftDepthMajor, bool RightDepthMajor>
TW_UNWATCHED void run_product(const PendingProduct& product) {
  product.note_reads(product);
  constexpr int kDepth = 32 / sizeof(T);
  float a[kLaneRows][kDepth];
  for (int slot = 0; slot < kLaneRows; ++slot) {
    const int row = thread_index() % 128 / 32 * 16 + tile_row(slot);
    for (int k = 0; k < kDepth; ++k)
      a[slot][k] =
          product.a.bits == 0 ? product.rows[slot][k % 16] : to_float(*product.a.address<T>(row, k, LeftDepthMajor));
  }
  for (int n = 0; n < Columns / kTileSize * kLaneColumns; ++n) {
    const int tile = n / kLaneColumns;
    const int column = tile * kTileSize + tile_column(tile_element(0, n % kLaneColumns));
    double sums[kLaneRows] = {};
    for (int k = 0; k < kDepth; ++k) {
      const float b = to_float(*product.b.address<T>(column, k, RightDepthMajor));
      for (int slot = 0; slot < kLaneRows; ++slot) sums[slot] += a[slot][k] * b;
    }
    for (int slot = 0; slot < kLaneRows; ++slot) {
      float& result = product.d[tile].x[tile_element(slot, n % kLaneColumns)];
      result = product.discarded ? __builtin_nanf("") : truncated<T>(product.add ? result + sums[slot] : sums[slot]);
    }
  }
}

}  // namespace tw::emulator

namespace tw::hopper {

inline void wgmma_begin() { sync_wave(); }
inline void wgmma_discard_if(bool condition) { emulator::ProductQueue::own().discarding = condition; }

inline void wgmma_commit() {
  ++emulator::ProductQueue::own().groups;
  wgmma_discard_if(false);
}

template <int Pending>
inline void wgmma_wait() {
  emulator::ProductQueue& queue = emulator::ProductQueue::own();
  int kept = 0;
  for (int n = 0; n < queue.count; ++n) {
    if (queue.products[n].group < queue.groups - Pending) {
      queue.products[n].run(queue.products[n]);
    } else {
      queue.products[kept++] = queue.products[n];
    }
  }
  queue.count = kept;
  sync_wave();
}

template <class T, int Columns, bool LeftDepthMajor, bool RightDepthMajor = LeftDepthMajor>
inline void wgmma(Tile* d, uint64_t a, uint64_t b, int add) {
  emulator::ProductQueue::own().push({.run = emulator::run_product<T, Columns, LeftDepthMajor, RightDepthMajor>,
                                      .note_reads = emulator::note_reads<T, Columns, LeftDepthMajor, RightDepthMajor>,
                                      .d = d,
                                      .a = {a},
                                      .b = {b},
                                      .add = add != 0});
}

inline void wgmma_e4m3(Tile* d, uint64_t a, uint64_t b, int add) { wgmma<Float8E4M3, 128, false>(d, a, b, add); }

template <class T, int Columns, bool RightDepthMajor = true>
inline void wgmma(Tile* d, const PackedTile& a, uint64_t b) {
  static PackedTile operands[512];
  operands[thread_index()] = a;
  sync_wave();
  auto& product =
      emulator::ProductQueue::own().push({.run = emulator::run_product<T, Columns, false, RightDepthMajor>,
                                          .note_reads = emulator::note_reads<T, Columns, false, RightDepthMajor>,
                                          .d = d,
                                          .b = {b},
                                          .add = true});
  for (int slot = 0; slot < kLaneRows; ++slot) {
    for (int k = 0; k < 16; ++k) {
      const uint32_t word = operands[thread_index() / 4 * 4 + k % 8 / 2].x[k / 8 * 2 + slot];
      product.rows[slot][k] = to_float(T{static_cast<uint16_t>(word >> k % 2 * 16)});
    }
  }
  sync_wave();
}

}  // namespace tw::hopper
