// What the sources under isa/ need before they switch to their instruction set.
//
// Everything is built with baseline flags, and only a namespace per instruction set gets a target pragma. A per-file
// -march would leak wide instructions into inline functions that the linker shares with baseline code.
#pragma once

#define TILEWRIGHT_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define TILEWRIGHT_TARGET_BEGIN(features) \
  TILEWRIGHT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TILEWRIGHT_TARGET_END TILEWRIGHT_PRAGMA(clang attribute pop)
#else
#define TILEWRIGHT_TARGET_BEGIN(features) TILEWRIGHT_PRAGMA(GCC push_options) TILEWRIGHT_PRAGMA(GCC target(features))
#define TILEWRIGHT_TARGET_END TILEWRIGHT_PRAGMA(GCC pop_options)
#endif

#define TILEWRIGHT_INLINE [[gnu::always_inline]] inline
/// Loops over registers must unroll, or their arrays end up in memory.
#define TILEWRIGHT_UNROLL TILEWRIGHT_PRAGMA(GCC unroll 16)

namespace tilewright::cpu {

template <class T, int Lanes>
struct VectorType {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));  // NOLINT(modernize-use-using): GCC needs typedef
};

template <class T, int Lanes>
using Vector = typename VectorType<T, Lanes>::Type;

}  // namespace tilewright::cpu
