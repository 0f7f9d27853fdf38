#pragma once

#include <cstddef>
#include <functional>

namespace tilewright {

/// The caller's threads. Results never depend on how many there are.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  [[nodiscard]] virtual int size() const = 0;
  /// Calls `work` `count` times, in parallel where it can, and returns once all calls have. `work` does not throw.
  virtual void run(int count, const std::function<void()>& work) = 0;
};

/// Starts threads for each call, for programs that have no pool of their own.
class SpawningThreadPool final : public ThreadPool {
 public:
  /// 0 means one thread per core.
  explicit SpawningThreadPool(int threads = 0);
  [[nodiscard]] int size() const override { return threads_; }
  void run(int count, const std::function<void()>& work) override;

 private:
  int threads_;
};

/// The caller's allocator of GPU memory.
class Workspace {
 public:
  virtual ~Workspace() = default;
  /// Memory on the operation's device, aligned to 64 bytes or more, that stays valid for the work that the operation
  /// queues. Throws if there is none.
  virtual void* allocate(size_t bytes) = 0;
};

/// What an operation borrows from its caller.
struct Context {
  /// Null means a SpawningThreadPool with one thread per core.
  ThreadPool* threads = nullptr;
  /// The cudaStream_t or hipStream_t on which to queue GPU work. Null is the default stream.
  void* stream = nullptr;
  /// Null means the driver's stream-ordered allocator.
  Workspace* workspace = nullptr;
};

}  // namespace tilewright
