// Stacks that take turns on one thread. A switch through ucontext would cost a system call.
#pragma once

#include <cstddef>

namespace tilewright::emulator {

/// Saves the caller's place in `from`, and continues at `to`.
extern "C" void tilewright_switch_fiber(void** from, void* to);

/// Memory for one fiber, with a guard page beneath it.
class FiberStack {
 public:
  FiberStack();
  ~FiberStack();
  FiberStack(const FiberStack&) = delete;
  FiberStack& operator=(const FiberStack&) = delete;

  /// A place from which to start `run`, which must never return.
  [[nodiscard]] void* start(void (*run)()) const;
  [[nodiscard]] bool holds(const void* address) const;

 private:
  char* memory_;
};

}  // namespace tilewright::emulator
