// Matrix products whose operands are Reals. bf16_products.h gives the same names.
#pragma once

/// A word is what one lane multiplies at a time: kPack consecutive elements along the product's depth.
using Word = Real;
using Words = Reals;
constexpr int kPack = 1;
/// Whether probabilities are rounded to bf16 before they are used.
constexpr bool kCoarseProbabilities = false;

TILEWRIGHT_INLINE Reals dot(Words a, Words b, Reals sum) { return multiply_add(a, b, sum); }

/// Words of consecutive elements.
template <class T>
TILEWRIGHT_INLINE Words load_words(const T* from) {
  return load_reals(from);
}

/// The words of 2 * kLanes elements, in an order that depends on T alone.
template <class T>
TILEWRIGHT_INLINE void load_unordered_words(const T* from, Words* to) {
  load_unordered(from, to);
}

/// Words made of the same lane of kPack rows.
TILEWRIGHT_INLINE Words words_across(const Reals (&rows)[kPack]) { return rows[0]; }

/// Stores kPack rows, `stride` words apart, each as words of consecutive lanes.
TILEWRIGHT_INLINE void store_words_along(Word* to, ptrdiff_t /*stride*/, const Reals (&rows)[kPack]) {
  store(to, rows[0]);
}
