// Elements and runs of a Strided tensor. With C::kAligned, a run is dense and aligned, and exists wholly or not at all.
#pragma once

#include "gate.h"
#include "quant/arguments.h"
#include "quant/codes.h"

namespace tw {

template <class T>
TW_DEVICE T& element_of(const Strided& tensor, int64_t matrix, int64_t row, int64_t index) {
  return *reinterpret_cast<T*>(tensor.data + matrix * tensor.matrix_step + row * tensor.row_step + index * tensor.step);
}

using CodeFloats = Run<float, kCodeRun>;

/// The codes of a run, the first lowest.
template <class Code>
using CodeWords = Words<kCodeRun / kCodesPerByte<Code> / 4>;

/// Which row of which matrix.
struct RowPlace {
  TW_DEVICE RowPlace(const CodeShape& shape, uint32_t number)
      : matrix(number / shape.rows), row(number - matrix * shape.rows) {}

  /// Elements past the `available` ones repeat the first.
  template <class C, class T, class Result>
  TW_DEVICE Result load(const Strided& tensor, int index, int available) const {
    constexpr int kCount = sizeof(Result) / sizeof(T);
    if constexpr (C::kAligned) {
      return element_of<const Result>(tensor, matrix, row, index);
    } else {
      Run<T, kCount> run;
      TW_UNROLL
      for (int n = 0; n < kCount; ++n)
        run.x[n] = element_of<const T>(tensor, matrix, row, index + (n < available ? n : 0));
      return bit_cast<Result>(run);
    }
  }

  template <class C, class T, class Value>
  TW_DEVICE void store(const Strided& tensor, int index, int available, const Value& value) const {
    constexpr int kCount = sizeof(Value) / sizeof(T);
    if constexpr (C::kAligned) {
      element_of<Value>(tensor, matrix, row, index) = value;
    } else {
      const auto run = bit_cast<Run<T, kCount>>(value);
      TW_UNROLL
      for (int n = 0; n < kCount; ++n) {
        if (n < available) element_of<T>(tensor, matrix, row, index + n) = run.x[n];
      }
    }
  }

  uint32_t matrix, row;
};

/// A run of floats as it lies in memory.
template <class T>
struct StoredFloats {
  Words<sizeof(T) * kCodeRun / 4> words;

  TW_DEVICE float operator[](int n) const {
    if constexpr (sizeof(T) == 2) {
      return half_of<T>(words.x[n / 2], n % 2);
    } else {
      return bit_cast<float>(words.x[n]);
    }
  }

  /// Rounds `value(n)` for each element.
  template <class Value>
  static TW_DEVICE StoredFloats of(Value value) {
    StoredFloats result;
    TW_UNROLL
    for (int w = 0; w < static_cast<int>(sizeof(T)) * kCodeRun / 4; ++w) {
      if constexpr (sizeof(T) == 2) {
        result.words.x[w] = pack_pair<T>(value(2 * w), value(2 * w + 1));
      } else {
        result.words.x[w] = bit_cast<uint32_t>(value(w));
      }
    }
    return result;
  }
};

}  // namespace tw
