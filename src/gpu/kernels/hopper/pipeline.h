// A block is one producing warpgroup, which loads, and two consuming ones, which multiply. These connect them.
#pragma once

#include "expression.h"
#include "hopper/instructions.h"
#include "unrolled.h"

namespace tw::hopper {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWaves = kGroupThreads / kWaveSize;
inline constexpr int kGroupRows = 64;
inline constexpr int kConsumers = 2;

/// Runs the roles, with the registers that each needs. `produce` gets its wave's number, and `consume` its group's.
template <int ProducingWaves = 1, class Produce, class Consume>
TW_DEVICE void specialise(Produce produce, Consume consume) {
  if (thread_index() == 0) fence_async_proxy();
  sync_block();
  const int wave = wave_index();
  if (wave < kGroupWaves) {
    shrink_registers<40>();
    if (wave < ProducingWaves) produce(wave);
  } else {
    grow_registers<232>();
    consume(wave / kGroupWaves - 1);
  }
}

/// The first of this wave's 16 rows among the consumers' 128.
TW_DEVICE int first_wave_row() { return (thread_index() - kGroupThreads) / kWaveSize * kTileSize; }

/// The consuming groups use the tensor cores in turn. Group 1 passes first, and the last pass must be taken.
TW_DEVICE void take_turn(int group) { named_sync(1 + group, kConsumers * kGroupThreads); }
TW_DEVICE void pass_turn(int group) { named_arrive(2 - group, kConsumers * kGroupThreads); }

/// Buffers that are filled and released in turn. Steps count from 0 and use buffer `step % Stages`.
/// A buffer is full after Fillers threads have arrived, and free after Readers waves have released it.
template <int Stages, int Fillers = 1, int Readers = kConsumers * kGroupWaves>
class Ring {
 public:
  /// Takes its barriers from the front of `shared`.
  TW_DEVICE explicit Ring(char*& shared) : barriers_(shared_address(shared)) {
    shared += 16 * Stages;
    if (thread_index() != 0) return;
    TW_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      barrier_init(full(stage), Fillers);
      barrier_init(full(stage) + 8, Readers);
    }
  }

  static TW_DEVICE uint32_t stage(uint32_t step) { return step % Stages; }
  [[nodiscard]] TW_DEVICE uint32_t full(uint32_t step) const { return barriers_ + 16 * stage(step); }

  TW_DEVICE void await_free(uint32_t step) const { barrier_wait(full(step) + 8, ~(step / Stages) & 1); }
  TW_DEVICE void await_full(uint32_t step) const { barrier_wait(full(step), step / Stages & 1); }
  TW_DEVICE void release(uint32_t step) const {
    sync_wave();
    if (lane_index() == 0) barrier_arrive(full(step) + 8);
  }

 private:
  uint32_t barriers_;
};

}  // namespace tw::hopper
