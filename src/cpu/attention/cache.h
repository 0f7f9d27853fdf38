// Cache writes on the CPU, for arguments whose shapes, dtypes and devices are already checked.
#pragma once

#include <vector>

#include "tilewright/cache.h"

namespace tilewright::cpu {

/// Where one row of every head goes, and the row of the rotation's tables that turns it.
struct Move {
  int64_t batch;
  int64_t token;
  int64_t page;  ///< Along dimension 0 of the destination.
  int64_t slot;  ///< Along dimension 2.
  int64_t position;
};

/// These check every index, and throw std::out_of_range.
std::vector<Move> place_keys(const CacheAppend& in);
std::vector<Move> place_queries(const CacheAppend& in);

void append_cache(const CacheAppend& in, const Context& context);

}  // namespace tilewright::cpu
