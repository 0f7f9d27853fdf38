// Hopper's barriers, and the tensor copies that complete on them.
#pragma once

#include "dialect/dialect.h"
#include "emulator/tensor_map.h"

namespace tw::emulator {

inline void expect(bool condition, const char* problem) {
  if (!condition) machine->fail(problem, nullptr, 0);
}

/// The 128-byte swizzle acts on addresses.
TW_UNWATCHED inline char* swizzled(uint32_t address) { return machine->shared + (address ^ (address >> 3 & 0x70)); }

struct Barrier {
  uint8_t parity;
  uint8_t arrivals;
  int16_t missing;
  int32_t bytes;

  static Barrier& at(uint32_t address) { return *reinterpret_cast<Barrier*>(machine->shared + address); }

  TW_UNWATCHED void settle() {
    expect(missing >= 0 && parity <= 1, "too many arrivals at a barrier, or one that was not initialised");
    if (missing != 0 || bytes != 0) return;
    note(Event::EndPhase, this);
    parity ^= 1;
    missing = arrivals;
  }
};

struct TensorCopy {
  uint32_t to;
  uint32_t barrier;
  TensorMap map;
  int at[4];

  [[nodiscard]] int row_bytes() const { return map.box[0] * static_cast<int>(map.steps[0]); }
  [[nodiscard]] int bytes() const { return map.box[1] * row_bytes(); }

  TW_UNWATCHED void land() const {
    for (int row = 0; row < map.box[1]; ++row) {
      for (int column = 0; column < map.box[0]; ++column) {
        const long index[4] = {at[0] + column, at[1] + row, at[2], at[3]};
        const char* from = map.data;
        bool inside = true;
        for (int d = 0; d < 4; ++d) {
          inside = inside && index[d] >= 0 && index[d] < map.sizes[d];
          from += index[d] * map.steps[d];
        }
        const uint32_t address = to + row * row_bytes() + column * map.steps[0];
        char* place = map.swizzle_bytes != 0 ? swizzled(address) : machine->shared + address;
        for (int n = 0; n < map.steps[0]; ++n) place[n] = inside ? from[n] : 0;
      }
    }
    Barrier::at(barrier).bytes -= bytes();
    Barrier::at(barrier).settle();
  }
};

struct NamedBarrier {
  uint32_t arrived;
  uint32_t generation;
};

/// Of the running block.
struct AsyncState {
  static constexpr int kMaxCopies = 64;
  TensorCopy copies[kMaxCopies];
  int copy_count;
  NamedBarrier named[16];
};
inline AsyncState async_state;

}  // namespace tw::emulator

namespace tw {

inline uint32_t shared_address(const void* shared) {
  return static_cast<const char*>(shared) - emulator::machine->shared;
}

namespace hopper {

TW_UNWATCHED inline void barrier_init(uint32_t barrier, uint32_t arrivals) {
  // Kernels make their barriers first, and a failed launch may have left state behind.
  emulator::async_state = {};
  emulator::Barrier::at(barrier) = {0, static_cast<uint8_t>(arrivals), static_cast<int16_t>(arrivals), 0};
}

TW_UNWATCHED inline void barrier_expect(uint32_t barrier, uint32_t bytes) {
  emulator::Barrier::at(barrier).bytes += static_cast<int32_t>(bytes);
}

TW_UNWATCHED inline void barrier_arrive(uint32_t barrier) {
  note(emulator::Event::Arrive, &emulator::Barrier::at(barrier));
  --emulator::Barrier::at(barrier).missing;
  emulator::Barrier::at(barrier).settle();
}

inline void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  barrier_expect(barrier, bytes);
  barrier_arrive(barrier);
}

inline void barrier_arrive_after_copies(uint32_t barrier) {
  commit_copies();
  wait_copies<0>();
  barrier_arrive(barrier);
}

/// A copy lands as late as it can, when its barrier is awaited, and until then its target holds NaN.
TW_UNWATCHED inline void barrier_wait(uint32_t barrier, uint32_t parity) {
  emulator::AsyncState& state = emulator::async_state;
  while (emulator::Barrier::at(barrier).parity == parity) {
    int n = 0;
    while (n < state.copy_count && state.copies[n].barrier != barrier) ++n;
    if (n == state.copy_count) {
      pause();
    } else {
      state.copies[n].land();
      state.copies[n] = state.copies[--state.copy_count];
    }
  }
  note(emulator::Event::Pass, &emulator::Barrier::at(barrier));
}

TW_UNWATCHED inline void tma_load(uint32_t to, const void* map, uint32_t barrier, int column, int row, int head,
                                  int batch) {
  emulator::AsyncState& state = emulator::async_state;
  const emulator::TensorCopy copy{
      to, barrier, *static_cast<const emulator::TensorMap*>(map), {column, row, head, batch}};
  emulator::expect(copy.map.swizzle_bytes == 0
                       ? to % 128 == 0 && copy.row_bytes() % 16 == 0
                       : to % 1024 == 0 && copy.map.swizzle_bytes == 128 && copy.row_bytes() == 128,
                   "only aligned copies, unswizzled or of panels 128 bytes wide, are modelled");
  emulator::expect(column * copy.map.steps[0] % 16 == 0, "a tensor copy that does not start at a multiple of 16 bytes");
  emulator::expect(state.copy_count < emulator::AsyncState::kMaxCopies, "too many copies in flight");
  note(emulator::Event::TensorWrite, emulator::machine->shared + to, copy.bytes());
  note(emulator::Event::Arrive, &emulator::Barrier::at(barrier));
  __builtin_memset(emulator::machine->shared + to, 0xFF, copy.bytes());
  state.copies[state.copy_count++] = copy;
}

inline void named_arrive(uint32_t id, uint32_t threads) {
  emulator::NamedBarrier& barrier = emulator::async_state.named[id];
  note(emulator::Event::Arrive, &barrier);
  if (++barrier.arrived < threads) return;
  note(emulator::Event::EndPhase, &barrier);
  barrier = {0, barrier.generation + 1};
}

inline void named_sync(uint32_t id, uint32_t threads) {
  const uint32_t generation = emulator::async_state.named[id].generation;
  named_arrive(id, threads);
  while (emulator::async_state.named[id].generation == generation) pause();
  note(emulator::Event::Pass, &emulator::async_state.named[id]);
}

}  // namespace hopper
}  // namespace tw
