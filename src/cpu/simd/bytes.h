// What decoders of narrow codes need: tables that fit in a vector, and products of bytes.
#pragma once

/// `table[index % lanes]` of each lane.
template <class V, class Indices>
TILEWRIGHT_INLINE V look_up(V table, Indices indices) {
  V result{};
  if constexpr (sizeof(Element<V>) == 2 && kName == "avx512-bf16") {
#ifdef __x86_64__
    // GCC would choose the form with two tables, which takes twice as long on Intel's cores.
    asm("vpermw %1, %2, %0" : "=v"(result) : "v"(table), "v"(indices));
#endif
  } else {
#ifdef __clang__
    for (int lane = 0; lane < kLanesOf<V>; ++lane) result[lane] = table[indices[lane] % kLanesOf<V>];
#else
    result = __builtin_shuffle(table, indices);
#endif
  }
  return result;
}

/// The same for bytes, where the table repeats every 16 and indices are below 16.
template <class V>
TILEWRIGHT_INLINE V look_up_bytes(V table, V indices) {
  if constexpr (sizeof(V) == 32) {
    // AVX2, where the compiler cannot know that no byte crosses the middle.
    using Chars = Like<char, V>;
    return reinterpret<V>(__builtin_ia32_pshufb256(reinterpret<Chars>(table), reinterpret<Chars>(indices)));
  } else {
    return look_up(table, indices);
  }
}

/// AVX2 only. Each 16-bit lane is the sum of two products of an unsigned and a signed byte.
template <class V>
TILEWRIGHT_INLINE Vector<int16_t, sizeof(V) / 2> multiply_byte_pairs(V magnitudes, V factors) {
  using Chars = Vector<char, sizeof(V)>;
  return __builtin_ia32_pmaddubsw256(reinterpret<Chars>(magnitudes), reinterpret<Chars>(factors));
}

/// AVX2 only. Each 32-bit lane is the sum of its two halves, times the factor.
template <class V>
TILEWRIGHT_INLINE Vector<int32_t, sizeof(V) / 4> multiply_short_pairs(V x, int16_t factor) {
  return __builtin_ia32_pmaddwd256(x, splat<V>(factor));
}

/// Makes later uses load it, where an instruction is faster from memory than from a register.
template <class T>
TILEWRIGHT_INLINE void keep_in_memory(T& value) {
  asm("" : "+m"(value));
}
