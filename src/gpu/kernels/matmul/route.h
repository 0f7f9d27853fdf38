// Each wave chooses one token's experts. It uses a word of shared memory for each expert and each group.
#pragma once

#include "matmul/groups.h"

namespace tw {

/// Ascends as floats do, with NaN on top. 0 is below all of them.
TW_DEVICE uint32_t key_of(float x) {
  const auto bits = bit_cast<uint32_t>(x == 0 ? 0.F : x);
  return x != x ? ~0U : (bits >> 31 != 0 ? ~bits : bits | 0x80000000U);
}

TW_DEVICE float value_of(uint32_t key) { return bit_cast<float>(key >> 31 != 0 ? key & 0x7FFFFFFFU : ~key); }

/// Of equal keys, the lower index ranks higher.
TW_DEVICE uint64_t rank_of(uint32_t key, int index) { return uint64_t{key} << 32 | (0x7FFFFFFF - index); }
TW_DEVICE int index_of(uint64_t rank) { return 0x7FFFFFFF - static_cast<int>(rank & 0x7FFFFFFF); }

/// The highest rank below `limit`, over the wave.
TW_DEVICE uint64_t best_below(const uint32_t* keys, int count, uint64_t limit) {
  uint64_t best = 0;
  for (int e = lane_index(); e < count; e += kWaveSize) {
    const uint64_t rank = rank_of(keys[e], e);
    if (rank < limit) best = maximum(best, rank);
  }
  TW_UNROLL
  for (int distance = 1; distance < kWaveSize; distance *= 2) best = maximum(best, shuffle_xor(best, distance));
  return best;
}

TW_DEVICE void keep_best_groups(const RouteArguments& a, uint32_t* keys, uint32_t* group_keys) {
  const int size = a.experts / a.groups;
  sync_wave();
  for (int group = lane_index(); group < a.groups; group += kWaveSize) {
    uint32_t first = 0;
    uint32_t second = 0;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = maximum(second, minimum(first, keys[e]));
      first = maximum(first, keys[e]);
    }
    group_keys[group] = a.bias.data != nullptr && size > 1 ? key_of(value_of(first) + value_of(second)) : first;
  }
  sync_wave();
  for (int group = lane_index(); group < a.groups; group += kWaveSize) {
    int better = 0;
    for (int other = 0; other < a.groups; ++other) {
      better += rank_of(group_keys[other], other) > rank_of(group_keys[group], group) ? 1 : 0;
    }
    for (int e = group * size; better >= a.top_groups && e < (group + 1) * size; ++e) keys[e] = 0;
  }
  sync_wave();
}

template <class C>
TW_DEVICE void route(const RouteArguments& a) {
  const int wave = wave_index();
  const int token = block_index() * a.waves + wave;
  if (token >= a.tokens) return;
  uint32_t* keys = reinterpret_cast<uint32_t*>(shared_memory()) + wave * (a.experts + a.groups);
  const auto logit = [&](int e) { return float_at_place(a.logits, token * a.logits.step + e * a.logits.column_step); };
  for (int e = lane_index(); e < a.experts; e += kWaveSize) keys[e] = key_of(logit(e));

  float top = 0;
  float sum = 1;
  const auto score = [&](float x) { return a.sigmoid != 0 ? 1 / (1 + exp(-x)) : exp(x - top) / sum; };
  if (a.sigmoid == 0) top = value_of(best_below(keys, a.experts, ~uint64_t{0}) >> 32);
  if (a.sigmoid == 0 && (a.renormalize == 0 || a.bias.data != nullptr)) {
    float own = 0;
    for (int e = lane_index(); e < a.experts; e += kWaveSize) own += exp(value_of(keys[e]) - top);
    sum = sum_lanes(own);
  }
  // Without a bias the logits decide: scores rise with them, but have more ties.
  for (int e = lane_index(); a.bias.data != nullptr && e < a.experts; e += kWaveSize) {
    keys[e] = key_of(score(value_of(keys[e])) + float_at_place(a.bias, e * a.bias.step));
  }
  if (a.top_groups < a.groups) keep_best_groups(a, keys, keys + a.experts);

  float* weights = a.weights + int64_t{token} * a.top_k;
  float total = 0;
  uint64_t last = ~uint64_t{0};
  for (int first = 0; first < a.top_k; first += kWaveSize) {
    int expert = 0;
    for (int k = first; k < minimum(first + kWaveSize, a.top_k); ++k) {
      last = best_below(keys, a.experts, last);
      if (k - first == lane_index()) expert = index_of(last);
    }
    const int k = first + lane_index();
    if (k >= a.top_k) continue;
    total += weights[k] = score(logit(expert));
    const int64_t at = int64_t{token} * a.top_k + k;
    if (a.ids.type == kInt64) {
      static_cast<int64_t*>(a.ids.data)[at] = expert;
    } else {
      static_cast<int32_t*>(a.ids.data)[at] = expert;
    }
  }
  const float factor = a.scale / (a.renormalize != 0 ? sum_lanes(total) + 1e-20F : 1);
  for (int k = lane_index(); k < a.top_k; k += kWaveSize) weights[k] *= factor;
}

}  // namespace tw
