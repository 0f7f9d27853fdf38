// Sums the gradients of the tensors that a score change captures.
//
// Floating-point atomics add in an order that varies. For the same bits on every run, the kernel runs twice: first to
// bound all possible sums, and then to add whole numbers of a unit that follows from the bound.
#pragma once

#include "attention/results.h"

namespace tw {

/// The log2 of that unit, from the bits of the greatest magnitude that any of 2^`threads_log2` threads adds in all.
TW_DEVICE int fixed_unit_log2(int32_t bound, int threads_log2) { return (bound >> 23) - 126 + threads_log2 - 61; }

/// x times 2^`exponent`, in two steps so that neither factor overflows.
TW_DEVICE float times_power_of_two(float x, int exponent) {
  const auto power = [](int n) { return bit_cast<float>((n + 127) << 23); };
  return x * power(exponent / 2) * power(exponent - exponent / 2);
}

/// One lane's additions for one row. Consecutive additions to one element become one atomic.
template <class C>
class CaptureSums {
 public:
  TW_DEVICE void add(const Arguments& a, const Query<C>& query, const Key<C>& key, float product, float upstream) {
    Terms<2 * kLoads> results;
    C::Captures::pairs({.score = product, .upstream = upstream}, a.score_words, query.captures.x, key.captures.x,
                       results.x);
    TW_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      if (results.x[2 * n + 1] != offsets_[n]) flush(a, n);
      offsets_[n] = results.x[2 * n + 1];
      sums_[n] += from_word<float>(results.x[2 * n]);
    }
  }

  /// Once per tile, which keeps the fp32 sums short.
  TW_DEVICE void flush(const Arguments& a) {
    TW_UNROLL
    for (int n = 0; n < kLoads; ++n) flush(a, n);
  }

  TW_DEVICE void finish(const Arguments& a) const {
    if constexpr (kLoads > 0 && C::kFixedPoint) {
      TW_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        if (magnitudes_[n] == 0) continue;
        // As integers, infinity and NaN are greatest.
        atomic_max(a.capture_bounds + C::Captures::gradient_of(n),
                   bit_cast<int32_t>(magnitudes_[n] * kLoads) & 0x7FFFFFFF);
      }
    }
  }

 private:
  static constexpr int kLoads = C::Captures::kOutputs / 2;

  TW_DEVICE void flush(const Arguments& a, int n) {
    if constexpr (kLoads > 0) {
      const float sum = sums_[n];
      sums_[n] = 0;
      if (sum == 0) return;
      const int gradient = C::Captures::gradient_of(n);
      if constexpr (!C::kFixedPoint) {
        atomic_add(static_cast<double*>(a.capture_sums[gradient]) + offsets_[n], static_cast<double>(sum));
      } else if (a.capture_step == kBoundSums) {
        magnitudes_[n] += abs(sum);
      } else {
        const float units =
            times_power_of_two(sum, -fixed_unit_log2(a.capture_bounds[gradient], a.capture_threads_log2));
        atomic_add(static_cast<uint64_t*>(a.capture_sums[gradient]) + offsets_[n],
                   static_cast<uint64_t>(op::to_int<int64_t>(round_even(units))));
      }
    }
  }

  Word offsets_[kLoads + 1] = {};
  float sums_[kLoads + 1] = {};
  float magnitudes_[kLoads + 1] = {};
};

template <class C>
TW_DEVICE void round_sums(const RoundingArguments& a) {
  using T = typename C::Element;
  const int64_t n = int64_t{block_index()} * kHelperThreads + thread_index();
  if (n >= a.count) return;
  float sum = not_a_number();
  if constexpr (!C::kFixedPoint) {
    sum = static_cast<float>(static_cast<const double*>(a.sums)[n]);
  } else if (bit_cast<float>(*a.bound) < infinity()) {
    sum = times_power_of_two(static_cast<float>(static_cast<const int64_t*>(a.sums)[n]),
                             fixed_unit_log2(*a.bound, a.threads_log2));
  }
  static_cast<T*>(a.to)[n] = round_to<T>(sum);
}

}  // namespace tw
