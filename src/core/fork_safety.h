// Locks and one-time initialization that a forked child can use.
//
// A child has only the forking thread, so it would wait forever for a mutex or for the initialization of a static
// variable that another thread held. Such code therefore runs inside a ForkBlocker. State that outlives a call must use
// ForkSafeMutex and `initialize_once` instead of std::mutex and function-local statics.
#pragma once

#include <atomic>
#include <mutex>
#include <type_traits>

namespace tilewright {

/// `fork` waits until no other thread has one. Its scope must not wait for Python's GIL or for a worker thread.
class ForkBlocker {
 public:
  ForkBlocker() { enter(); }
  ~ForkBlocker() { leave(); }
  ForkBlocker(const ForkBlocker&) = delete;
  ForkBlocker& operator=(const ForkBlocker&) = delete;

 private:
  friend class ForkSafeMutex;
  static void enter();
  static void leave();
};

/// A recursive mutex that is never locked in a new child process.
class ForkSafeMutex {
 public:
  void lock() {
    ForkBlocker::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkBlocker::leave();
  }

 private:
  std::recursive_mutex mutex_;
};

/// The result of the first call of the lambda `make` that did not throw. It is never destroyed.
template <class Make>
  requires std::is_class_v<Make>
const auto& initialize_once(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<const Value*> published = nullptr;
  if (const Value* value = published.load(std::memory_order_acquire)) return *value;
  const ForkBlocker blocker;
  static const Value* const value = new Value(make());
  published.store(value, std::memory_order_release);
  return *value;
}

}  // namespace tilewright
