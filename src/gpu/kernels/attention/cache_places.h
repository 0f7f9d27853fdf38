// Where each token goes. Every index comes from device memory, so it is checked before use and reported if bad.
#pragma once

#include "attention/sequence.h"
// After the arguments on which it builds.
#include "attention/cache_arguments.h"

namespace tw {

TW_DEVICE bool expect(const CacheArguments& a, FaultWord word, bool good) {
  if (!good) a.faults[word] = 1;
  return good;
}

/// The new tokens of one sequence, and the slots that it has in use.
struct Appended {
  int64_t begin, end, used;
  bool good;

  TW_DEVICE Appended(const CacheArguments& a, int n)
      : begin(a.offsets.data != nullptr ? entry(a.offsets, n) : 0),
        end(a.offsets.data != nullptr ? entry(a.offsets, n + 1) : a.key.tokens),
        used(entry(a.key_lengths, n)) {
    const int64_t start = a.key_starts.data != nullptr ? entry(a.key_starts, n) : 0;
    good = expect(a, kBadCachePlace,
                  begin >= 0 && begin <= end && end <= a.key.tokens && used >= 0 &&
                      used <= a.capacity - (end - begin) && start >= 0 && start <= used + (end - begin));
  }
};

/// One token of a tensor laid out like the key.
struct Token {
  int batch, index;
  int sequence;
  int64_t place = 0;    ///< In its sequence's cache.
  bool unused = false;  ///< It is packed, but belongs to no sequence.
  bool good = true;

  TW_DEVICE Token(const CacheArguments& a, const Transfer& transfer, int number)
      : batch(number / transfer.tokens), index(number % transfer.tokens), sequence(batch) {
    if (a.slots.data != nullptr) return;
    if (a.offsets.data != nullptr) {
      unused = a.sequences == 0;
      if (unused) return;
      for (int end = a.sequences; end - sequence > 1;) {
        const int middle = sequence + (end - sequence) / 2;
        (entry(a.offsets, middle) <= index ? sequence : end) = middle;
      }
    }
    const Appended appended(a, sequence);
    good = appended.good;
    if (!good) return;
    unused = a.offsets.data != nullptr && (index < appended.begin || index >= appended.end);
    place = appended.used + index - appended.begin;
  }
};

TW_DEVICE int64_t slot_of(const CacheArguments& a, int number) {
  return entry(a.slots, number / a.key.tokens, number % a.key.tokens);
}

/// One thread per token.
template <class C>
TW_DEVICE void claim_slots(const CacheArguments& a) {
  const int number = block_index() * kCacheThreads + thread_index();
  if (number >= a.batches * a.key.tokens) return;
  const int64_t slot = slot_of(a, number);
  if (slot >= 0) atomic_max(a.claims + slot % a.buckets, number);
}

/// Whether a later token has the same slot. The whole wave calls this.
TW_DEVICE bool is_overwritten(const CacheArguments& a, int number, int64_t slot) {
  const int last = a.claims != nullptr ? a.claims[slot % a.buckets] : a.batches * a.key.tokens - 1;
  bool found = false;
  for (int other = number + 1 + lane_index(); other <= last; other += kWaveSize) found |= slot_of(a, other) == slot;
  return ballot(found) != 0;
}

/// Along dimensions 0 and 2 of a destination. A negative page leaves the token out.
struct Destination {
  int page, slot;
};

TW_DEVICE Destination destination_of(const CacheArguments& a, const Token& token) {
  constexpr Destination kNowhere{-1, 0};
  if (a.slots.data != nullptr) {
    const int number = token.batch * a.key.tokens + token.index;
    const int64_t slot = slot_of(a, number);
    if (slot < 0 || !expect(a, kBadCachePlace, slot < a.capacity) || is_overwritten(a, number, slot)) return kNowhere;
    return {static_cast<int>(slot / a.page_size), static_cast<int>(slot % a.page_size)};
  }
  if (token.unused || !token.good) return kNowhere;
  const int place = static_cast<int>(token.place);
  if (a.page_table.data == nullptr) return {token.sequence, place};
  const int64_t page = entry(a.page_table, token.sequence, place / a.page_size);
  if (!expect(a, kBadCachePlace, page >= 0 && page < a.pages)) return kNowhere;
  return {static_cast<int>(page), place % a.page_size};
}

}  // namespace tw
