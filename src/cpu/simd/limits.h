// The loops that measure what the hardware can do at best.
#pragma once

inline double spin_multipliers(int64_t rounds) {
  constexpr int kChains = std::max(12, kAccumulators);
  // Volatile values keep the compiler from merging the chains or dropping them.
  const volatile Word opaque = 0;
  volatile Real sink = 0;
  const auto factor = splat<Words>(opaque);
  Reals sums[kChains];
  for (Reals& sum : sums) sum = splat<Reals>(sink);
  for (int64_t round = 0; round < rounds; ++round) {
    TILEWRIGHT_UNROLL
    for (int n = 0; n < kChains; ++n) sums[n] = dot(reinterpret<Words>(sums[n]), factor, sums[n]);
  }
  TILEWRIGHT_UNROLL
  for (int n = 0; n < kChains; ++n) sink = sum_lanes(sums[n]);
  return 2.0 * kLanes * kPack * kChains * static_cast<double>(rounds);
}

/// Several streams keep more cache lines in flight than one does.
inline uint32_t read_memory(const char* data, size_t bytes) {
  constexpr size_t kStreams = 4;
  const size_t length = bytes / kStreams / sizeof(Bits) * sizeof(Bits);
  Bits seen{};
  for (size_t at = 0; at < length; at += sizeof(Bits)) {
    TILEWRIGHT_UNROLL
    for (size_t stream = 0; stream < kStreams; ++stream) seen |= load<Bits>(data + stream * length + at);
  }
  return any(seen) ? 1 : 0;
}
