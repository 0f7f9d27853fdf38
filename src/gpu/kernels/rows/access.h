// How a thread finds its row, and moves runs of it.
#pragma once

#include "gate.h"
#include "rows/arguments.h"

namespace tw {

/// Where one row starts in each operand. The compiler drops the operands that a kernel never uses.
template <int Count>
struct RowStarts {
  TW_DEVICE RowStarts(const RowSet<Count>& set, uint32_t row) : operands(set.operands) {
    TW_UNROLL
    for (int n = 0; n < Count; ++n) starts[n] = set.operands[n].data;
    TW_UNROLL
    for (int d = 0; d < kRowDimensions; ++d) {
      const bool outermost = d + 1 >= set.shape.rank;
      const uint32_t outer = outermost ? 0 : row / set.shape.sizes[d];
      const uint32_t index = row - outer * set.shape.sizes[d];
      TW_UNROLL
      for (int n = 0; n < Count; ++n) starts[n] += index * set.operands[n].steps[d];
      if (outermost) break;
      row = outer;
    }
  }

  /// A run of more than one element is dense and aligned.
  template <class T, int Length>
  TW_DEVICE Run<T, Length>& at(int operand, int64_t column) const {
    const int64_t step = Length > 1 ? int64_t{sizeof(T)} : operands[operand].element_step;
    return *reinterpret_cast<Run<T, Length>*>(starts[operand] + column * step);
  }

  const RowOperand* operands;
  char* starts[Count];
};

/// A thread's place, where each block takes one tile of a few rows, and a thread takes Items runs of it.
template <int Length, int Items>
struct TilePlace {
  TW_DEVICE TilePlace(const RowShape& shape, uint32_t block) {
    const uint32_t group = shape.tiles == 1 ? block : block / shape.tiles;
    const int lanes = 1 << shape.lane_bits;
    row = group * (kRowThreads >> shape.lane_bits) + (thread_index() >> shape.lane_bits);
    tile = block - group * shape.tiles;
    lane = thread_index() & (lanes - 1);
    step = lanes * Length;
    first = int64_t{tile} * (step * Items) + lane * Length;
  }

  TW_DEVICE int64_t column(int item) const { return first + item * step; }

  uint32_t row, tile;
  int lane, step;
  int64_t first;
};

/// A run as it travels: whole words, so that 16-bit elements take half a register each.
template <class T, int Length>
struct Packed {
  static constexpr bool kInWords = sizeof(T) == 2 && Length % 2 == 0;

  TW_DEVICE void load(const Run<T, Length>& from) {
    if constexpr (kInWords) {
      words = reinterpret_cast<const Words<Length / 2>&>(from);
    } else {
      const Run<T, Length> run = from;
      TW_UNROLL
      for (int n = 0; n < Length; ++n) words.x[n] = bit_cast<uint32_t>(to_float(run.x[n]));
    }
  }

  TW_DEVICE void store(Run<T, Length>& to) const {
    if constexpr (kInWords) {
      reinterpret_cast<Words<Length / 2>&>(to) = words;
    } else {
      Run<T, Length> run;
      TW_UNROLL
      for (int n = 0; n < Length; ++n) run.x[n] = from_float<T>((*this)[n]);
      to = run;
    }
  }

  TW_DEVICE float operator[](int n) const {
    if constexpr (!kInWords) {
      return bit_cast<float>(words.x[n]);
    } else if constexpr (kSame<T, BFloat16>) {
      return bit_cast<float>(n % 2 == 0 ? words.x[n / 2] << 16 : words.x[n / 2] & 0xFFFF0000);
    } else {
      return to_float(T{static_cast<uint16_t>(words.x[n / 2] >> (n % 2 * 16))});
    }
  }

  /// Rounds `value(n)` for each element.
  template <class Value>
  static TW_DEVICE Packed of(Value value) {
    Packed result;
    TW_UNROLL
    for (int n = 0; n < Length; n += kInWords ? 2 : 1) {
      if constexpr (kInWords) {
        result.words.x[n / 2] = pack_pair<T>(value(n), value(n + 1));
      } else {
        result.words.x[n] = bit_cast<uint32_t>(to_float(from_float<T>(value(n))));
      }
    }
    return result;
  }

  Words<kInWords ? Length / 2 : Length> words = {};
};

}  // namespace tw
