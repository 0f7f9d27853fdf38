// The small kernels around the products: see matmul::Engine on the host. All run kPairThreads threads per block.
#pragma once

#include "matmul/runs.h"

namespace tw {

TW_DEVICE int64_t global_thread() { return int64_t{block_index()} * kPairThreads + thread_index(); }

/// A thread per run of a token.
template <class C>
TW_DEVICE void sum_by_token(const PairArguments& a) {
  constexpr int kInFlight = 8;
  const Groups& g = a.groups;
  const int runs = ceil_div(a.out.width, kRunLength);
  const auto token = static_cast<int>(global_thread() / runs);
  if (token >= g.tokens) return;
  const int column = static_cast<int>(global_thread() - int64_t{token} * runs) * kRunLength;
  const bool listed = g.token_ids.data != nullptr;
  const int end = listed ? first_above(g.token_ids, g.pairs, token) : (token + 1) * g.top_k;
  Floats sums{};
  for (int first = listed ? first_above(g.token_ids, g.pairs, token - 1) : token * g.top_k; first < end;
       first += kInFlight) {
    // A skipped pair's row is read too, so that no load waits for an id.
    StoredRun<C> stored[kInFlight];
    int experts[kInFlight];
    TW_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      stored[n] = load_stored<C>(a.rows.data + (first + n) * a.rows.row_step, column,
                                 first + n < end ? a.out.width - column : 0);
    }
    TW_UNROLL
    for (int n = 0; n < kInFlight; ++n) experts[n] = first + n < end ? check_expert(g, first + n) : kSkipped;
    TW_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      if (report(g, experts[n]) != kSkipped)
        add_scaled(sums, widen<C>(stored[n]), experts[n] == kBad ? not_a_number() : 1);
    }
  }
  store_floats<C>(a.out.data + token * a.out.row_step, column, a.out.width - column, sums);
}

/// A lane looks at each row, and its wave fills those that need it.
template <class C>
TW_DEVICE void clear_skipped(const PairArguments& a) {
  const Groups& g = a.groups;
  const auto row = static_cast<int>(global_thread());
  const int expert = row < g.pairs ? expert_of(g, a.out.order == kSorted ? g.slots[row].pair : row) : 0;
  const uint64_t bad = ballot(expert == kBad);
  for (uint64_t rest = ballot(expert < 0); rest != 0; rest &= rest - 1) {
    const int lane = count_trailing_zeros(rest);
    Floats values;
    TW_UNROLL
    for (float& value : values.x) value = (bad >> lane & 1) != 0 ? not_a_number() : 0;
    char* to = a.out.data + (row - lane_index() + lane) * a.out.row_step;
    for (int column = lane_index() * kRunLength; column < a.out.width; column += kWaveSize * kRunLength) {
      store_floats<C>(to, column, a.out.width - column, values);
    }
  }
}

/// A block per kSummedRuns runs of an expert. Uses kPairThreads runs of shared floats.
template <class C>
TW_DEVICE void sum_by_expert(const PairArguments& a) {
  constexpr int kDown = kPairThreads / kSummedRuns;
  const Groups& g = a.groups;
  const int blocks = ceil_div(a.out.width, kSummedRuns * kRunLength);
  const int expert = block_index() / blocks;
  const int column = (block_index() % blocks * kSummedRuns + thread_index() % kSummedRuns) * kRunLength;
  Floats sums{};
  for (int position = g.offsets[expert] + thread_index() / kSummedRuns; position < g.offsets[expert + 1];
       position += kDown) {
    const Slot slot = g.slots[position];
    add_scaled(sums, widen<C>(load_stored<C>(row_of(a.rows, position, slot), column, a.out.width - column)),
               a.weighted != 0 ? slot.weight : 1);
  }
  auto* partial = reinterpret_cast<Floats*>(shared_memory());
  partial[thread_index()] = sums;
  sync_block();
  if (thread_index() >= kSummedRuns) return;
  for (int n = 1; n < kDown; ++n) add_scaled(sums, partial[n * kSummedRuns + thread_index()], 1);
  store_floats<C>(a.out.data + expert * a.out.row_step, column, a.out.width - column, sums);
}

/// A wave per sorted position.
template <class C>
TW_DEVICE void finish_routing_gradient(const PairArguments& a) {
  const Groups& g = a.groups;
  const int position = block_index() * (kPairThreads / kWaveSize) + wave_index();
  if (position >= g.pairs) return;
  const Slot slot = g.slots[position];
  const int expert = expert_of(g, slot.pair);
  float sum = expert == kBad ? not_a_number() : 0;
  for (int part = lane_index(); expert >= 0 && part < a.parts; part += kWaveSize)
    sum += a.dots[int64_t{slot.pair} * a.parts + part];
  const int width = expert >= 0 && a.bias.data != nullptr ? a.bias.width : 0;
  for (int column = lane_index() * kRunLength; column < width; column += kWaveSize * kRunLength) {
    const Floats row = widen<C>(load_stored<C>(row_of(a.rows, position, slot), column, width - column));
    const Floats bias = widen<C>(load_stored<C>(a.bias.data + expert * a.bias.row_step, column, width - column));
    TW_UNROLL
    for (int n = 0; n < kRunLength; ++n) sum = fma(row.x[n], bias.x[n], sum);
  }
  sum = sum_lanes(sum);
  if (lane_index() != 0) return;
  if (a.gradient.type == kFloat32) {
    static_cast<float*>(a.gradient.data)[slot.pair] = sum;
  } else {
    static_cast<uint16_t*>(a.gradient.data)[slot.pair] =
        a.gradient.type == kBFloat16 ? from_float<BFloat16>(sum).bits : from_float<Float16>(sum).bits;
  }
}

}  // namespace tw
