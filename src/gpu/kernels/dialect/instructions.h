// The lowest layer: everything that needs inline assembly or a compiler's built-in function.
#pragma once

#include "dialect/integers.h"

#ifdef TW_NVIDIA
#include "dialect/nvidia_instructions.h"
#elif defined(TW_INTEL)
#include "dialect/intel_instructions.h"
#include "dialect/substitutes.h"
#else
#include "dialect/amd_instructions.h"
#include "dialect/substitutes.h"
#endif

namespace tw {

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class To, class From>
TW_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  native::copy_bytes<sizeof(To)>(&to, &from);
  return to;
}

/// Consecutive elements, aligned so that they move in as few accesses as possible.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Run {
  T x[Count];
};

template <int Count>
using Words = Run<uint32_t, Count>;

/// The widest access.
using Chunk = Words<4>;

}  // namespace tw
