// Takes the place of the file of this name when a kernel is built for the emulator.
#pragma once

#include "emulator/wgmma.h"

namespace tw::hopper {

template <int Count>
inline void shrink_registers() {}
template <int Count>
inline void grow_registers() {}
inline void fence_async_proxy() { note(emulator::Event::Fence, nullptr); }
inline void pin(float& /*x*/) {}
inline void pin(uint32_t& /*x*/) {}

/// Lane 8m + r names row r of matrix m, and each lane gives one word of every matrix.
inline void store_matrices(uint32_t row, const PackedTile& tile) {
  emulator::expect(row % 16 == 0, "stmatrix to a misaligned row");
  for (int m = 0; m < 4; ++m) {
    const uint32_t address = shuffle(row, 8 * m + lane_index() / 4) + lane_index() % 4 * 4;
    *reinterpret_cast<uint32_t*>(emulator::machine->shared + address) = tile.x[m];
  }
}

inline void atomic_add_four(float* sums, const float* x) {
  auto& run = *reinterpret_cast<Run<float, 4>*>(sums);
  for (int n = 0; n < 4; ++n) atomic_add(run.x + n, x[n]);
}

}  // namespace tw::hopper
