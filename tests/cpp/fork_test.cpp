// A child that is forked while another thread holds a lock, or runs a one-time initialization, can use them.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <latch>
#include <thread>

#include "core/fork_safety.h"
#include "expr/definition.h"

namespace tilewright::test {
namespace {

using Callback = std::function<void()>;

/// Forks while another thread is inside `run_critical_section`, which calls its argument from there. Returns the wait
/// status of a child that then enters the same section.
int fork_during(const std::function<void(const Callback&)>& run_critical_section) {
  constexpr unsigned kTimeoutSeconds = 10;
  std::latch entered(1);
  std::latch forked(1);
  const std::jthread thread([&] {
    run_critical_section([&] {
      entered.count_down();
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    });
    forked.wait();
  });
  entered.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(kTimeoutSeconds);
    run_critical_section([] {});
    _exit(0);
  }
  forked.count_down();
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(Fork, WaitsForAMutex) {
  ForkSafeMutex mutex;
  const auto hold_mutex = [&](const Callback& callback) {
    const std::lock_guard lock(mutex);
    callback();
  };
  EXPECT_EQ(fork_during(hold_mutex), 0);
}

TEST(Fork, WaitsForAOneTimeInitialization) {
  EXPECT_EQ(fork_during([](const Callback& callback) { initialize_once([&] { return callback(), 1; }); }), 0);
}

TEST(Fork, WaitsForTheAnalysisOfAFunction) {
  const Function function = make_score([](Expr x, Expr, Expr, Expr, Expr) { return x; });
  const auto derive = [&](const Callback& callback) {
    function.definition->derived<int>({}, [&] { return callback(), 1; });
  };
  EXPECT_EQ(fork_during(derive), 0);
}

}  // namespace
}  // namespace tilewright::test
