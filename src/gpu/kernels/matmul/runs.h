// Runs of kRunLength elements in global memory. With C::kAligned, a run is aligned, and exists wholly or not at all.
#pragma once

#include "matmul/groups.h"

namespace tw {

using Floats = Run<float, kRunLength>;

/// As stored, in words so that it stays packed.
template <class C>
using StoredRun = Words<sizeof(typename C::Element) * kRunLength / 4>;

/// Elements past the `available` ones are zeros.
template <class C>
TW_DEVICE StoredRun<C> load_stored(const char* row, int column, int available) {
  using T = typename C::Element;
  const T* from = reinterpret_cast<const T*>(row) + column;
  if constexpr (C::kAligned) {
    StoredRun<C> run{};
    if (available > 0) run = *reinterpret_cast<const StoredRun<C>*>(from);
    return run;
  } else {
    Run<T, kRunLength> run{};
    TW_UNROLL
    for (int n = 0; n < kRunLength; ++n) {
      if (n < available) run.x[n] = from[n];
    }
    return bit_cast<StoredRun<C>>(run);
  }
}

template <class C>
TW_DEVICE Floats widen(const StoredRun<C>& stored) {
  const auto run = bit_cast<Run<typename C::Element, kRunLength>>(stored);
  Floats values;
  TW_UNROLL
  for (int n = 0; n < kRunLength; ++n) values.x[n] = to_float(run.x[n]);
  return values;
}

template <class C>
TW_DEVICE void store_floats(char* row, int column, int available, const Floats& values) {
  using T = typename C::Element;
  T* to = reinterpret_cast<T*>(row) + column;
  if constexpr (!C::kAligned) {
    TW_UNROLL
    for (int n = 0; n < kRunLength; ++n) {
      if (n < available) to[n] = from_float<T>(values.x[n]);
    }
  } else if constexpr (sizeof(T) == 2) {
    Chunk packed;
    TW_UNROLL
    for (int w = 0; w < 4; ++w) packed.x[w] = pack_pair<T>(values.x[2 * w], values.x[2 * w + 1]);
    if (available > 0) *reinterpret_cast<Chunk*>(to) = packed;
  } else if (available > 0) {
    *reinterpret_cast<Floats*>(to) = values;
  }
}

TW_DEVICE void add_scaled(Floats& sums, const Floats& values, float factor) {
  TW_UNROLL
  for (int n = 0; n < kRunLength; ++n) sums.x[n] = fma(values.x[n], factor, sums.x[n]);
}

}  // namespace tw
