// What the kernels that write caches are told. The host includes this file too, after arguments.h.
#pragma once

namespace tw {

inline constexpr int kCacheThreads = 64;

/// The rows of one tensor on their way to another.
struct Transfer {
  RowTensor source, destination;
  IndexTensor positions;
  const float* scale;
  int32_t heads;
  int32_t tokens;  ///< The size of the source's dimension 2.
};

struct CacheArguments {
  Transfer key, value, query;
  IndexTensor slots, key_lengths, key_starts, page_table, offsets;
  RowTensor cos, sin;
  volatile int32_t* faults;
  int32_t* claims;  ///< For each slot modulo `buckets`, the last token that has it. Null if tokens are few.
  int64_t buckets;
  int64_t capacity;  ///< Slots in the whole cache if `slots` is given, or else in one sequence.
  int64_t angles;    ///< Rows of cos and sin.
  int32_t pairs;     ///< Their columns.
  int32_t batches;
  int32_t sequences;
  int32_t pages;
  int32_t page_size;
  int32_t blocks;
};

}  // namespace tw
