// Writing new keys and values into the caches that attention reads. A bad argument throws std::invalid_argument, and
// an index that is out of range std::out_of_range, before anything is written. A GPU finds a bad index
// while it writes: it leaves that token out, or writes NaN for a bad position or scale, and a later call throws.
#pragma once

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Turns pairs of a row's first 2R elements by the angles of its position.
struct Rotation {
  TensorView cos;  ///< [positions, R], in any float dtype
  TensorView sin;
  bool interleaved = false;    ///< Pairs are (2n, 2n + 1), not (n, n + R)
  TensorView positions;        ///< [B, T]; by default, a token's place in its sequence's cache
  TensorView query_positions;  ///< [B, L]; by default, as for the keys
};

struct CacheAppend {
  TensorView key_cache;    ///< [N or pages, Hk, slots, E] or [..., E / x, x]; any strides; the key's dtype or FP8
  TensorView value_cache;  ///< [N or pages, Hk, slots, Ev]
  TensorView key;          ///< [B, Hk, T, E]
  TensorView value;        ///< [B, Hk, T, Ev]

  /// Either [B, T] numbers of slots, which count through dimensions 0 and 2 of a cache; a negative one skips its token.
  TensorView slots;
  /// Or, per sequence, [N] slots that are in use already. The tokens follow them.
  TensorView key_lengths;
  TensorView key_starts;  ///< [N]: slots before these do not exist, so they need no pages
  TensorView page_table;  ///< [N, pages per sequence]
  TensorView offsets;     ///< [N + 1] positions of packed sequences along dimension 2 of a batch of one

  /// One float32 each, by which keys and values are divided. FP8 saturates.
  TensorView key_scale;
  TensorView value_scale;

  Rotation rotation;         ///< Of the keys and the query; optional
  TensorView query;          ///< [B, Hq, L, E]; optional, and only checked unless there is a rotation
  TensorView rotated_query;  ///< Like the query, with last stride 1; needed if there is a query and a rotation
};

/// Where several tokens have one slot, the last one stays. On a GPU that holds only for `slots`.
void append_cache(const CacheAppend& append, const Context& context = {});

}  // namespace tilewright
