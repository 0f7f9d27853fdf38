// Seeded cases for property tests.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <random>
#include <string>

namespace tilewright::test {

/// Gives the same numbers with every standard library, which the standard distributions do not.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  /// Both ends are included.
  int64_t between(int64_t low, int64_t high) {
    const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low) + 1;
    return static_cast<int64_t>(static_cast<uint64_t>(low) + (count == 0 ? bits() : bits() % count));
  }
  double real(double low, double high) { return low + (high - low) * 0x1p-53 * static_cast<double>(bits() >> 11); }
  bool chance(double probability) { return real(0, 1) < probability; }

  template <class List>
  auto pick(const List& list) {
    return std::data(list)[bits() % std::size(list)];
  }
  template <class T>
  T pick(std::initializer_list<T> list) {
    return pick<std::initializer_list<T>>(list);
  }

 private:
  std::mt19937_64 engine_;
};

inline int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::stoll(text);
}

/// Multiplies the number of cases in every test.
inline int64_t test_scale() { return setting("TILEWRIGHT_TEST_SCALE", 1); }

/// Divides the number of seeds, for emulated CPUs. Those left are too few to say how often something holds.
inline int64_t test_divisor() { return setting("TILEWRIGHT_TEST_DIVISOR", 1); }

/// Calls `check(random)` once per seed, up to the first failure, whose message says how to begin with that seed.
template <class Check>
void for_each_seed(int count, const Check& check) {
  const int64_t first = setting("TILEWRIGHT_TEST_SEED", 0);
  const int64_t end = first + (count * test_scale() + test_divisor() - 1) / test_divisor();
  for (int64_t seed = first; seed < end && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("TILEWRIGHT_TEST_SEED=" + std::to_string(seed));
    Random random(seed);
    check(random);
  }
}

/// How often something held. Property tests use it to show that their cases were not nearly all trivial or skipped.
class Share {
 public:
  bool count(bool holds) {
    ++all_;
    held_ += holds ? 1 : 0;
    return holds;
  }
  void expect_above(double share, const char* what) const {
    if (!testing::Test::HasFailure() && test_divisor() == 1) {
      EXPECT_GT(held_ / all_, share) << "too few " << what;
    }
  }

 private:
  double all_ = 0;
  double held_ = 0;
};

}  // namespace tilewright::test
