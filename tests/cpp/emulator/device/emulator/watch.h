// Tells the emulator of a kernel's accesses. A watched kernel is built with the compiler's thread sanitizer, whose
// calls end here instead of in that sanitizer's library.
#pragma once

#include "emulator/machine.h"

/// For the models of instructions, which state their own accesses.
#define TW_UNWATCHED __attribute__((no_sanitize("thread")))

// The sanitizer sees neither a memcpy nor the load of a structure that a call takes by value.
#ifdef __SANITIZE_THREAD__
#define TW_WATCH_COPY(from, bytes) emulator::__tsan_read_range(from, bytes)
#define TW_WATCHED_BODY [[gnu::flatten]]
#else
#define TW_WATCH_COPY(from, bytes)
#define TW_WATCHED_BODY
#endif

namespace tw::emulator {

inline Machine* machine;

TW_UNWATCHED inline void note(Event event, const void* address, unsigned long bytes = 0) {
  if (machine->note != nullptr) machine->note(event, address, bytes);
}

// NOLINTBEGIN
extern "C" {

/// The linker's bounds of this library, which holds only constants and the models' state.
[[gnu::visibility("hidden")]] extern const char __ehdr_start[], _end[];

#define TW_HOOK(name, event, bytes, ...)                                         \
  TW_UNWATCHED void __tsan_##name(const void* at __VA_OPT__(, ) __VA_ARGS__) {   \
    if (at < __ehdr_start || at >= _end) machine->note(Event::event, at, bytes); \
  }
#define TW_HOOKS(bytes)                       \
  TW_HOOK(read##bytes, Read, bytes)           \
  TW_HOOK(write##bytes, Write, bytes)         \
  TW_HOOK(unaligned_read##bytes, Read, bytes) \
  TW_HOOK(unaligned_write##bytes, Write, bytes)
TW_HOOKS(1)
TW_HOOKS(2)
TW_HOOKS(4)
TW_HOOKS(8)
TW_HOOKS(16)
TW_HOOK(read_range, Read, bytes, unsigned long bytes)
TW_HOOK(write_range, Write, bytes, unsigned long bytes)
TW_UNWATCHED void __tsan_init() {}
TW_UNWATCHED void __tsan_func_entry(void*) {}
TW_UNWATCHED void __tsan_func_exit() {}
}
// NOLINTEND

}  // namespace tw::emulator
