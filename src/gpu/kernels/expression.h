// What the source that is generated from an expression calls.
#pragma once

#include "dialect/dialect.h"

namespace tw {

/// Values pass between generated functions in words. The conversions vanish once the functions are inlined.
using Word = int64_t;

template <int Count>
struct Terms {
  Word x[Count > 0 ? Count : 1];
};

template <class T>
inline constexpr bool kIsReal = kSame<T, float> || kSame<T, double>;

template <class T>
TW_DEVICE T from_word(Word word) {
  if constexpr (kSame<T, float>) {
    return bit_cast<float>(static_cast<int32_t>(word));
  } else if constexpr (kSame<T, double>) {
    return bit_cast<double>(word);
  } else {
    return static_cast<T>(word);
  }
}

template <class T>
TW_DEVICE Word to_word(T value) {
  if constexpr (kSame<T, float>) {
    return bit_cast<int32_t>(value);
  } else if constexpr (kSame<T, double>) {
    return bit_cast<Word>(value);
  } else {
    return value;
  }
}

struct Inputs {
  float score, upstream, scale;
  int32_t batch, head, row, column, query_length, key_length;
};

template <class T>
TW_DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
TW_DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
TW_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

namespace op {

template <class T, class Stored>
TW_DEVICE T load(Word address, int64_t offset) {
  const Stored element = reinterpret_cast<const Stored*>(address)[offset];
  if constexpr (kIsReal<T> && !kSame<Stored, double>) {
    return to_float(element);
  } else {
    return static_cast<T>(element);
  }
}

// int32 is used only where nothing overflows, and int64 wraps.
template <class T>
TW_DEVICE T add(T a, T b) {
  if constexpr (sizeof(T) == 8) return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  return a + b;
}

template <class T>
TW_DEVICE T sub(T a, T b) {
  if constexpr (sizeof(T) == 8) return static_cast<T>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
  return a - b;
}

template <class T>
TW_DEVICE T mul(T a, T b) {
  if constexpr (sizeof(T) == 8) return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  return a * b;
}

template <class T>
TW_DEVICE T negate(T x) {
  if constexpr (kIsReal<T>) return -x;
  return sub<T>(0, x);
}

template <class T>
TW_DEVICE T absolute(T x) {
  if constexpr (kIsReal<T>) return abs(x);
  return x < 0 ? negate(x) : x;
}

template <class T>
TW_DEVICE T invert(T x) {
  if constexpr (kSame<T, bool>) {
    return !x;
  } else {
    return ~x;
  }
}

template <class T>
TW_DEVICE T wrap_index(T index, T size) {
  return maximum<T>(0, minimum<T>(index < 0 ? index + size : index, size - 1));
}

template <class T>
TW_DEVICE T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return mul(a, b);
  const T quotient = a / b;
  return quotient - (quotient * b != a && (a < 0) != (b < 0) ? 1 : 0);
}

template <class T>
TW_DEVICE T modulo(T a, T b) {
  return b == 0 ? 0 : sub(a, mul(floor_divide(a, b), b));
}

/// Binary long division, in which every subtraction is exact.
template <class T>
TW_DEVICE T fmod(T a, T b) {
  const T divisor = abs(b);
  T remainder = abs(a);
  if (!(remainder < infinity() && divisor > 0)) return not_a_number();
  if (remainder < divisor) return a;
  T multiple = divisor;
  TW_NO_UNROLL
  while (2 * multiple <= remainder) multiple *= 2;
  TW_NO_UNROLL
  for (; multiple >= divisor; multiple /= 2) remainder -= remainder >= multiple ? multiple : 0;
  return a < 0 ? -remainder : remainder;
}

template <class T>
TW_DEVICE T power(T base, T exponent) {
  if constexpr (kIsReal<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    int64_t result = 1;
    int64_t square = base;
    for (auto rest = static_cast<uint64_t>(exponent); rest != 0; rest >>= 1, square = mul(square, square)) {
      if ((rest & 1) != 0) result = mul(result, square);
    }
    return static_cast<T>(result);
  }
}

template <class T>
TW_DEVICE T shift_left(T a, T bits) {
  return bits < 0 || bits > 63 ? 0 : static_cast<T>(static_cast<uint64_t>(a) << bits);
}

template <class T>
TW_DEVICE T shift_right(T a, T bits) {
  constexpr T kTop = 8 * sizeof(T) - 1;
  return a >> (bits < 0 || bits > kTop ? kTop : bits);
}

template <class T, class From>
TW_DEVICE T to_int(From x) {
  if constexpr (kIsReal<From> && sizeof(T) == 8) {
    if (x != x) return 0;
    if (abs(x) >= 0x1p63F) return x > 0 ? 0x7FFFFFFFFFFFFFFF : ~0x7FFFFFFFFFFFFFFF;
  }
  return static_cast<T>(x);
}

TW_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504F); }

}  // namespace op
}  // namespace tw
