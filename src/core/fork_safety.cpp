#include "core/fork_safety.h"

#include <chrono>
#include <thread>

#include "core/system.h"

namespace tilewright {
namespace {

/// Held during a fork, so that no thread starts to block it meanwhile.
constinit std::mutex entry_mutex;
constinit std::atomic<int> blocking_thread_count = 0;
constinit thread_local int nesting_depth = 0;

// A fork from inside a ForkBlocker is a vendor's compiler starting a program, and must not wait for itself.
void prepare_fork() {
  if (nesting_depth > 0) return;
  entry_mutex.lock();
  while (blocking_thread_count > 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void finish_fork() {
  if (nesting_depth == 0) entry_mutex.unlock();
}

[[maybe_unused]] const bool has_fork_handlers =
    (system::register_fork_handlers(prepare_fork, finish_fork, finish_fork), true);

}  // namespace

void ForkBlocker::enter() {
  if (nesting_depth++ > 0) return;
  const std::lock_guard lock(entry_mutex);
  ++blocking_thread_count;
}

void ForkBlocker::leave() {
  if (--nesting_depth == 0) --blocking_thread_count;
}

}  // namespace tilewright
