// A stable counting sort of pairs by expert. Each block has a chunk of pairs, and kSortThreads threads.
#pragma once

#include "matmul/groups.h"

namespace tw {

/// Skipped and bad pairs go after the last expert's.
TW_DEVICE int bucket_of(const Groups& g, int pair) {
  const int expert = expert_of(g, pair);
  return expert < 0 ? g.experts : expert;
}

TW_DEVICE int chunk_end(const SortArguments& a) { return minimum((block_index() + 1) * a.chunk_pairs, a.groups.pairs); }

TW_DEVICE void count_chunk(const SortArguments& a, int32_t* counts) {
  for (int e = thread_index(); e <= a.groups.experts; e += kSortThreads) counts[e] = 0;
  sync_block();
  for (int pair = block_index() * a.chunk_pairs + thread_index(); pair < chunk_end(a); pair += kSortThreads) {
    atomic_add(counts + bucket_of(a.groups, pair), 1);
  }
  sync_block();
}

template <class C>
TW_DEVICE void count_pairs(const SortArguments& a) {
  auto* counts = reinterpret_cast<int32_t*>(shared_memory());
  count_chunk(a, counts);
  const int buckets = a.groups.experts + 1;
  for (int e = thread_index(); e < buckets; e += kSortThreads) a.counts[block_index() * buckets + e] = counts[e];
}

/// Sets `next` to where this chunk's first pair of each bucket goes.
TW_DEVICE void find_starts(const SortArguments& a, int32_t* next, int32_t* totals) {
  const int buckets = a.groups.experts + 1;
  if (a.counts == nullptr) count_chunk(a, totals);
  for (int e = thread_index(); e < buckets; e += kSortThreads) {
    int earlier = 0;
    int total = 0;
    for (int chunk = 0; a.counts != nullptr && chunk < a.chunks; ++chunk) {
      const int count = a.counts[chunk * buckets + e];
      earlier += chunk < block_index() ? count : 0;
      total += count;
    }
    next[e] = earlier;
    if (a.counts != nullptr) totals[e] = total;
  }
  sync_block();
  if (wave_index() == 0) {
    const int span = ceil_div(buckets, kWaveSize);
    const int end = minimum((lane_index() + 1) * span, buckets);
    int start = 0;
    for (int e = lane_index() * span; e < end; ++e) start += totals[e];
    start = sum_before(start);
    for (int e = lane_index() * span; e < end; start += totals[e++]) {
      next[e] += start;
      if (block_index() != 0) continue;
      if (a.ends == nullptr) a.groups.offsets[e] = start;
      if (a.ends != nullptr && e > 0) a.ends[e - 1] = start;
    }
  }
  sync_block();
}

template <class C>
TW_DEVICE void place_pairs(const SortArguments& a) {
  const Groups& g = a.groups;
  auto* next = reinterpret_cast<int32_t*>(shared_memory());
  find_starts(a, next, next + g.experts + 1);
  const int wave = wave_index();
  for (int first = block_index() * a.chunk_pairs; first < chunk_end(a); first += kSortThreads) {
    const int pair = first + thread_index();
    const bool exists = pair < chunk_end(a);
    const int bucket = exists ? bucket_of(g, pair) : 0;
    const Slot slot = exists ? slot_of(g, pair) : Slot{};
    uint64_t alike = ballot(exists);
    for (int bit = 1; bit <= g.experts; bit *= 2) {
      const uint64_t set = ballot((bucket & bit) != 0);
      alike &= (bucket & bit) != 0 ? set : ~set;
    }
    const int rank = popcount(alike & ((uint64_t{1} << lane_index()) - 1));
    int position = 0;
    for (int turn = 0; turn < kSortThreads / kWaveSize; ++turn) {
      if (turn == wave) {
        position = next[bucket] + rank;
        sync_wave();
        if (exists && rank == 0) next[bucket] = position + popcount(alike);
      }
      sync_block();
    }
    if (exists && a.ends == nullptr) g.slots[position] = slot;
    if (exists && a.ends != nullptr) a.order[position] = pair;
  }
}

/// Checks and copies a sort that the caller made. With an order, the codes start as zeros, so a pair that it lacks is
/// bad.
template <class C>
TW_DEVICE void adopt_pairs(const SortArguments& a) {
  const Groups& g = a.groups;
  const auto end_of = [&](int e) -> int64_t {
    return e < 0 ? 0 : (g.ends.data != nullptr ? int_at(g.ends, e) : g.pairs);
  };
  bool bad = false;
  for (int e = lane_index(); e < g.experts; e += kWaveSize) bad |= end_of(e) < end_of(e - 1) || end_of(e) > g.pairs;
  bad = ballot(bad) != 0;
  for (int e = thread_index(); block_index() == 0 && e <= g.experts; e += kSortThreads) {
    g.offsets[e] = bad ? 0 : static_cast<int>(end_of(e - 1));
  }
  if (bad) g.faults[kBadRouting] = 1;
  const int position = block_index() * kSortThreads + thread_index();
  if (position >= g.pairs) return;
  const int64_t pair = g.order.data != nullptr ? int_at(g.order, position) : position;
  if (pair < 0 || pair >= g.pairs) {
    g.faults[kBadRouting] = 1;
    g.slots[position] = {0, 0, not_a_number()};
    return;
  }
  const int expert = g.ends.data != nullptr ? first_above(g.ends, g.experts, position) : 0;
  g.slots[position] = slot_of(g, static_cast<int>(pair));
  if (g.codes != nullptr) g.codes[pair] = 2 + (bad ? kBad : (expert == g.experts ? kSkipped : expert));
}

}  // namespace tw
