// The kernel that writes new keys and values into caches. One block moves every head of one token of one tensor.
#pragma once

#include "attention/cache_places.h"

namespace tw {

/// What happens to a row on its way.
struct Change {
  int pairs;         ///< How many are rotated.
  int64_t position;  ///< The row of cos and sin.
  float divisor;     ///< NaN marks a row whose position or scale is bad.
  bool blank;        ///< Zeros take the place of the source.
};

TW_DEVICE Change change_of(const CacheArguments& a, const Transfer& transfer, const Token& token, int pairs) {
  if (token.unused) return {0, 0, 1, true};
  const float scale = transfer.scale != nullptr ? *transfer.scale : 1;
  const int64_t position =
      transfer.positions.data != nullptr ? entry(transfer.positions, token.batch, token.index) : token.place;
  const bool has_angles = pairs == 0 || (position >= 0 && position < a.angles);
  if (token.good && expect(a, kBadCacheFactor, has_angles && scale > 0 && scale < infinity())) {
    return {pairs, position, scale, false};
  }
  return {0, 0, not_a_number(), true};
}

template <class C>
TW_DEVICE float angle(const RowTensor& table, int64_t position, int pair) {
  const char* at = table.data + position * table.batch_step + pair * table.head_step;
  return op::load<float, typename C::Angle>(reinterpret_cast<Word>(at), 0);
}

/// A thread takes two runs of Count elements, chosen so that they hold both halves of each pair that it rotates.
template <class C, class To, int Count>
TW_DEVICE void move_token(const CacheArguments& a, const Transfer& transfer, const Token& token, Destination to,
                          int pairs) {
  using From = typename C::Element;
  const RowTensor& source = transfer.source;
  const RowTensor& destination = transfer.destination;
  const Change change = change_of(a, transfer, token, pairs);
  const int per_head = ceil_div(source.width, 2 * Count);
  for (int item = thread_index(); item < transfer.heads * per_head; item += kCacheThreads) {
    const int head = item / per_head;
    const int pair = item % per_head * Count;
    const bool apart = !C::kInterleaved && pair < change.pairs;
    const int starts[] = {apart ? pair : 2 * pair, apart ? pair + change.pairs : 2 * pair + Count};

    float x[2 * Count] = {};
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (change.blank || starts[half] >= source.width) continue;
      const auto run = *reinterpret_cast<const Run<From, Count>*>(row_at(source, token.batch, head, token.index) +
                                                                  starts[half] * source.element_step);
      TW_UNROLL
      for (int n = 0; n < Count; ++n) x[half * Count + n] = to_float(run.x[n]);
    }
    if (pair < change.pairs) {
      TW_UNROLL
      for (int n = 0; n < Count; ++n) {
        const float cosine = angle<C>(a.cos, change.position, pair + n);
        const float sine = angle<C>(a.sin, change.position, pair + n);
        float& first = x[C::kInterleaved ? 2 * n : n];
        float& second = x[C::kInterleaved ? 2 * n + 1 : Count + n];
        const float turned = first * cosine - second * sine;
        second = first * sine + second * cosine;
        first = turned;
      }
    }
    if (change.divisor != 1) {
      TW_UNROLL
      for (int n = 0; n < 2 * Count; ++n) x[n] /= change.divisor;
    }
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int start = starts[half];
      if (start >= source.width) continue;
      Run<To, Count> run;
      TW_UNROLL
      for (int n = 0; n < Count; ++n) run.x[n] = from_float<To>(x[half * Count + n]);
      *reinterpret_cast<Run<To, Count>*>(row_at(destination, to.page, head, to.slot) +
                                         start / destination.run_length * destination.run_step +
                                         start % destination.run_length * destination.element_step) = run;
    }
  }
}

/// Blocks take the keys, then the values, then the queries.
template <class C>
TW_DEVICE void append_cache(const CacheArguments& a) {
  // A search through bad offsets may never reach the bad one, so each sequence is also checked in its own right.
  for (int64_t n = int64_t{block_index()} * kCacheThreads + thread_index(); n < a.sequences;
       n += int64_t{a.blocks} * kCacheThreads) {
    static_cast<void>(Appended(a, static_cast<int>(n)));
  }
  const int tokens = a.batches * a.key.tokens;
  if (block_index() >= 2 * tokens) {
    const Token token(a, a.query, block_index() - 2 * tokens);
    move_token<C, typename C::Element, C::kQueryRun>(a, a.query, token, {token.batch, token.index}, a.pairs);
    return;
  }
  const Token token(a, a.key, block_index() % tokens);
  const Destination to = destination_of(a, token);
  if (to.page < 0) return;
  if (block_index() < tokens) {
    move_token<C, typename C::Stored, C::kKeyRun>(a, a.key, token, to, a.pairs);
  } else {
    move_token<C, typename C::Stored, C::kValueRun>(a, a.value, token, to, 0);
  }
}

}  // namespace tw
