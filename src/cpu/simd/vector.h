// The vector vocabulary, on the compiler's vector types.
//
// This header, and every other one that isa/kernels.h lists, is included inside an instruction set's namespace. That
// namespace first gives kVectorBytes, kPanelVectors, kAccumulators and Real, and may overload the templates here.
#pragma once

constexpr int kLanes = kVectorBytes / sizeof(Real);
/// A panel is the queries that one micro-kernel call keeps along its lanes.
constexpr int kPanelLanes = kPanelVectors * kLanes;
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

using Reals = Vector<Real, kLanes>;
/// 32 bits per lane: a mask of 0 or -1, or raw bits.
using Masks = Vector<int32_t, kLanes>;
using Bits = Vector<uint32_t, kLanes>;

template <class V>
using Element = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);
/// As many lanes as V, of type T.
template <class T, class V>
using Like = Vector<T, kLanesOf<V>>;

template <class V>
TILEWRIGHT_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
TILEWRIGHT_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <class V>
TILEWRIGHT_INLINE V splat(Element<V> x) {
  return x - V{};
}

template <class T, class V>
TILEWRIGHT_INLINE Like<T, V> convert(V x) {
  return __builtin_convertvector(x, Like<T, V>);
}

template <class To, class From>
TILEWRIGHT_INLINE To reinterpret(From x) {
  return __builtin_bit_cast(To, x);
}

/// `mask` holds 0 or -1 per lane, in integers of any width.
template <class M, class V>
TILEWRIGHT_INLINE V select(M mask, V a, V b) {
  using Matching = decltype(a < b);
  return __builtin_convertvector(mask, Matching) < 0 ? a : b;
}

/// These two give `b` if either operand is NaN.
template <class V>
TILEWRIGHT_INLINE V minimum(V a, V b) {
  return a < b ? a : b;
}

template <class V>
TILEWRIGHT_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

template <class V>
TILEWRIGHT_INLINE auto is_nan(V x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class V>
TILEWRIGHT_INLINE V absolute(V x) {
  using Ints = decltype(x < x);
  return reinterpret<V>(reinterpret<Ints>(x) & std::numeric_limits<Element<Ints>>::max());
}

template <class V>
TILEWRIGHT_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

/// Keeps the compiler from loading a value again for each use, where that would make loads the limit.
template <class V>
TILEWRIGHT_INLINE V in_register(V x) {
  return x;
}

template <class M>
TILEWRIGHT_INLINE bool any(M mask) {
  Element<M> found = 0;
  for (int lane = 0; lane < kLanesOf<M>; ++lane) found |= mask[lane];
  return found != 0;
}

/// Bit n says whether lane n of the mask is set.
template <class M>
TILEWRIGHT_INLINE unsigned lane_bits(M mask) {
  unsigned bits = 0;
  TILEWRIGHT_UNROLL
  for (int lane = 0; lane < kLanesOf<M>; ++lane) bits |= mask[lane] & 1U << lane;
  return bits;
}

template <class V, class F>
TILEWRIGHT_INLINE V per_lane(V a, V b, F function) {
  V result{};
  for (int lane = 0; lane < kLanesOf<V>; ++lane) result[lane] = static_cast<Element<V>>(function(a[lane], b[lane]));
  return result;
}

template <class V, class F>
TILEWRIGHT_INLINE V per_lane(V x, F function) {
  V result{};
  for (int lane = 0; lane < kLanesOf<V>; ++lane) result[lane] = function(x[lane]);
  return result;
}

/// Cut a and b into runs of `Run` lanes. Gives the even runs of both, alternating, or the odd ones.
template <int Run, bool Odd, class V, size_t... Lane>
TILEWRIGHT_INLINE V alternate(V a, V b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, ((Lane & Run) != 0 ? sizeof...(Lane) + Lane - Run : Lane) + (Odd ? Run : 0)...);
}

template <int Run, bool Odd, class V>
TILEWRIGHT_INLINE V alternate(V a, V b) {
  return alternate<Run, Odd>(a, b, std::make_index_sequence<kLanesOf<V>>{});
}

template <int First, int Count, class V>
TILEWRIGHT_INLINE Vector<Element<V>, Count> lanes_from(V x) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(x, x, (First + Lane)...);
  }(std::make_index_sequence<Count>{});
}

/// The even lanes of a and then of b, or the odd ones.
template <int Odd>
TILEWRIGHT_INLINE Reals every_other(Reals a, Reals b) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, (2 * Lane + Odd)...);
  }(std::make_index_sequence<kLanes>{});
}

template <int Run = kLanes / 2, class V>
TILEWRIGHT_INLINE void transpose(V (&rows)[kLanes]) {
  TILEWRIGHT_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    if ((r & Run) != 0) continue;
    const V even = alternate<Run, false>(rows[r], rows[r + Run]);
    rows[r + Run] = alternate<Run, true>(rows[r], rows[r + Run]);
    rows[r] = even;
  }
  if constexpr (Run > 1) transpose<Run / 2>(rows);
}

/// Lane r of each 2 * Run lanes of the result is the sum of those lanes of `rows[r]`, which is overwritten.
template <int Run = kLanes / 2>
TILEWRIGHT_INLINE Reals sum_each(Reals* rows) {
  TILEWRIGHT_UNROLL
  for (int r = 0; r < Run; ++r) {
    rows[r] = alternate<Run, false>(rows[r], rows[r + Run]) + alternate<Run, true>(rows[r], rows[r + Run]);
  }
  if constexpr (Run > 1) return sum_each<Run / 2>(rows);
  return rows[0];
}

template <int Run = kLanes / 2>
TILEWRIGHT_INLINE Real sum_lanes(Reals x) {
  x += alternate<Run, true>(x, x);
  if constexpr (Run > 1) return sum_lanes<Run / 2>(x);
  return x[0];
}

template <int Run = kLanes / 2>
TILEWRIGHT_INLINE Real max_lane(Reals x) {
  x = maximum(x, alternate<Run, true>(x, x));
  if constexpr (Run > 1) return max_lane<Run / 2>(x);
  return x[0];
}
