// The part of the lowest layer that is the same for every emulated vendor.
#pragma once

#include "emulator/watch.h"

#define TW_DEVICE inline
#define TW_GRID_CONSTANT
#define TW_UNROLL
#define TW_NO_UNROLL
#define TW_MATH_32(name) __builtin_##name##f
#define TW_MATH_64(name) __builtin_##name

// The parameter list that follows TW_KERNEL becomes the argument of TW_KERNEL_BODY.
#define TW_KERNEL(name, threads, min_blocks)                          \
  extern "C" [[gnu::visibility("default")]] const int name = threads; \
  TW_KERNEL_BODY
#define TW_KERNEL_BODY(...)                                                      \
  TW_WATCHED_BODY static void tw_body(__VA_ARGS__);                              \
  extern "C" [[gnu::visibility("default")]] const tw::emulator::Entry tw_entry = \
      tw::emulator::entry<tw_body>(tw_body);                                     \
  static void tw_body(__VA_ARGS__)

namespace tw::emulator {

template <auto Body, class Argument>
constexpr Entry entry(void (*)(Argument)) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's argument has at most 4096 bytes");
  return {[](const void* argument) { Body(*static_cast<const Argument*>(argument)); }, sizeof(Argument), &machine};
}

inline void execute(Instruction instruction, const void* a, const void* b, void* c) {
  machine->execute({instruction, a, b, c});
}

struct Place {
  const char* file;
  int line;
};

/// The compiler's alignment checks call this.
extern "C" void __ubsan_handle_type_mismatch_v1(void* place, void*) {  // NOLINT
  machine->fail("a misaligned access", static_cast<Place*>(place)->file, static_cast<Place*>(place)->line);
}

}  // namespace tw::emulator

namespace tw {

inline int thread_index() { return emulator::machine->thread; }
inline int block_index() { return emulator::machine->block; }
inline char* shared_memory() { return emulator::machine->shared; }
inline void sync_block() { emulator::machine->sync_block(); }
inline void sync_wave() { emulator::execute(emulator::Instruction::SyncWave, nullptr, nullptr, nullptr); }
inline void pause() { emulator::machine->pause(); }

inline uint64_t ballot(bool vote) {
  uint64_t votes;
  emulator::execute(emulator::Instruction::Ballot, &vote, nullptr, &votes);
  return votes;
}

// One lane runs at a time, so plain accesses are atomic.
#define TW_ATOMIC_ADD(T)                                                                   \
  TW_UNWATCHED inline T atomic_add(T* sum, T x) { /* NOLINT(bugprone-macro-parentheses) */ \
    emulator::note(emulator::Event::Atomic, sum, sizeof(T));                               \
    const T old = *sum;                                                                    \
    *sum = old + x;                                                                        \
    return old;                                                                            \
  }
TW_ATOMIC_ADD(float)
TW_ATOMIC_ADD(double)
TW_ATOMIC_ADD(int32_t)
TW_ATOMIC_ADD(uint64_t)
#undef TW_ATOMIC_ADD

TW_UNWATCHED inline int32_t atomic_max(int32_t* most, int32_t x) {
  emulator::note(emulator::Event::Atomic, most, sizeof(x));
  const int32_t old = *most;
  *most = x > old ? x : old;
  return old;
}

/// Both vendors flush subnormal results.
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_divide(float a, float b) { return a * (1 / b); }

namespace native {

template <int Bytes>
inline void copy_bytes(void* to, const void* from) {
  TW_WATCH_COPY(from, Bytes);
  __builtin_memcpy(to, from, Bytes);
}

inline uint32_t shuffle(uint32_t word, int lane) {
  uint32_t result;
  emulator::execute(emulator::Instruction::Shuffle, &word, &lane, &result);
  return result;
}

inline uint32_t shuffle_xor(uint32_t word, int bits) { return shuffle(word, thread_index() ^ bits); }
inline uint32_t first_lane(uint32_t word) { return shuffle(word, 0); }

inline uint32_t narrow_f16(float x) { return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x)); }
inline uint32_t pack_f16(float low, float high) { return narrow_f16(low) | narrow_f16(high) << 16; }
inline float widen_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

#define TW_MATRIX_INSTRUCTION(name, Model)                           \
  inline void name(float* c, const uint32_t* a, const uint32_t* b) { \
    emulator::execute(emulator::Instruction::Model, a, b, c);        \
  }

}  // namespace native
}  // namespace tw
