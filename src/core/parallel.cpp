#include "core/parallel.h"

#include <algorithm>
#include <exception>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#include "core/fork_safety.h"

namespace tilewright {
namespace {

ThreadPool& pool_of(const Context& context) {
  if (context.threads != nullptr) return *context.threads;
  return *initialize_once([] { return std::make_unique<SpawningThreadPool>(); });
}

}  // namespace

SpawningThreadPool::SpawningThreadPool(int threads)
    : threads_(threads > 0 ? threads : std::max(1, static_cast<int>(std::thread::hardware_concurrency()))) {}

void SpawningThreadPool::run(int count, const std::function<void()>& work) {
  std::vector<std::jthread> others;
  others.reserve(count);
  for (int thread = 1; thread < count; ++thread) others.emplace_back(work);
  work();
}

int thread_count(const Context& context) { return pool_of(context).size(); }

void TaskQueue::wait_until(const std::function<bool()>& ready) const {
  while (!ready()) {
    if (cancelled()) throw std::runtime_error("another worker failed");
    std::this_thread::yield();
  }
}

void TaskQueue::drain(const Context& context, int threads, const std::function<void()>& worker) {
  threads = static_cast<int>(std::min<int64_t>(threads, count_));
  if (threads <= 1) {
    if (count_ > 0) worker();
    return;
  }
  std::exception_ptr failure;
  pool_of(context).run(threads, [&] {
    try {
      worker();
    } catch (...) {
      if (!cancelled_.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tilewright
