// Matrix products on pairs of bf16, for instruction sets that give `dot` and `round_to_bf16`.
// real_products.h explains the names.
#pragma once

using Word = uint32_t;
using Words = Bits;
constexpr int kPack = 2;
constexpr bool kCoarseProbabilities = true;

TILEWRIGHT_INLINE Words load_words(const BFloat16* from) { return load<Words>(from); }

template <class T>
TILEWRIGHT_INLINE Words load_words(const T* from) {
  return reinterpret<Words>(round_to_bf16(load_reals(from), load_reals(from + kLanes)));
}

template <class T>
TILEWRIGHT_INLINE void load_unordered_words(const T* from, Words* to) {
  to[0] = load_words(from);
}

template <class V, size_t... Lane>
TILEWRIGHT_INLINE V interleave_halves(V x, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (Lane / 2 + Lane % 2 * kLanes)...);
}

TILEWRIGHT_INLINE Words words_across(const Reals (&rows)[kPack]) {
  return reinterpret<Words>(interleave_halves(round_to_bf16(rows[0], rows[1]), std::make_index_sequence<2 * kLanes>{}));
}

TILEWRIGHT_INLINE void store_words_along(Word* to, ptrdiff_t stride, const Reals (&rows)[kPack]) {
  const auto both = round_to_bf16(rows[0], rows[1]);
  store(to, lanes_from<0, kLanes>(both));
  store(to + stride, lanes_from<kLanes, kLanes>(both));
}
