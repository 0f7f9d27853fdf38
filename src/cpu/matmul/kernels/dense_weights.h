// Readers of weights that have the activations' dtype. readers.h says what a reader is.
#pragma once

/// [column][depth]
template <class T>
class WeightsAlongDepth {
 public:
  static constexpr bool kAlongDepth = true;
  static constexpr int kFewRows = 12;
  static constexpr int kPerLane = kPack;
  static constexpr int kStepElements = std::max<int>(2 * kLanes, 64 / sizeof(T));
  static constexpr int kPieces = kStepElements / (2 * kLanes);
  static constexpr int kPieceWords = 2 / kPack;

  WeightsAlongDepth(const Weights& weights, int expert)
      : data_(reinterpret_cast<const T*>(weights.values.address(expert))), stride_(weights.values.strides[1]) {}

  struct Column {
    const T* values;

    TILEWRIGHT_INLINE void load(int depth, int piece, Words* to) const {
      load_unordered_words(values + depth + piece * 2 * kLanes, to);
    }
    TILEWRIGHT_INLINE void load_last(int depth, int piece, int available, Words* to) const {
      const int skipped = std::min(piece * 2 * kLanes, available);
      load_unordered_words(
          Padded<T, 2 * kLanes>(values + depth + skipped, std::min(available - skipped, 2 * kLanes)).values, to);
    }
    TILEWRIGHT_INLINE void prefetch(int depth) const {
      TILEWRIGHT_UNROLL
      for (int at = 0; at < kStepElements; at += 64 / sizeof(T)) __builtin_prefetch(values + depth + at, 0, 2);
    }
  };

  [[nodiscard]] Column column(int index) const { return {data_ + index * stride_}; }

  static void arrange(const Rows& rows, Word* to, ptrdiff_t stride) {
    for (int r = 0; r < rows.count; ++r, to += stride) {
      const Column from{rows.row<T>(r)};
      for (int d = 0; d < round_up(rows.width, kStepElements); d += 2 * kLanes) {
        Words words[kPieceWords];
        if (d + 2 * kLanes <= rows.width) {
          from.load(d, 0, words);
        } else {
          from.load_last(std::min(d, rows.width), 0, std::max(rows.width - d, 0), words);
        }
        std::memcpy(to + d / kPack, words, sizeof(words));
      }
    }
  }

  void pack(const Patch& patch, Word* panel) const {
    for (int first = 0; first < patch.columns; first += kLanes) {
      const T* from = data_ + (patch.column + first) * stride_ + patch.depth;
      int d = 0;
      for (; first + kLanes <= patch.columns && d + kSquareDepth <= patch.depths; d += kSquareDepth) {
        pack_square(from + d, stride_, panel + d / kPack * kPanelLanes + first);
      }
      for (; d < patch.depths; d += kSquareDepth) {
        T padded[kLanes][kSquareDepth] = {};
        for (int c = 0; c < std::min(kLanes, patch.columns - first); ++c) {
          std::copy_n(from + c * stride_ + d, std::min(kSquareDepth, patch.depths - d), padded[c]);
        }
        pack_square(padded[0], kSquareDepth, panel + d / kPack * kPanelLanes + first);
      }
    }
  }

  void copy(const Patch patch, Word* strip) const {
    for (int c = 0; c < kStripColumns; ++c) {
      const T* from = data_ + (patch.column + std::min(c, patch.columns - 1)) * stride_ + patch.depth;
      Word* to = strip + c * kLanes;
      for (int d = 0; d < patch.depths; d += kWordVectorElements, to += kStripColumns * kLanes)
        store(to, load_words(from + d, patch.depths - d));
    }
  }

  [[nodiscard]] Runs memory_of(const Patch& patch) const {
    return {reinterpret_cast<const char*>(data_ + patch.column * stride_ + patch.depth), stride_ * ptrdiff_t{sizeof(T)},
            patch.columns, patch.depths * int{sizeof(T)}};
  }

 private:
  /// Turning bf16 in pairs, before it is widened, halves the shuffles.
  static constexpr bool kTurnsPairs = kPack == 1 && std::is_same_v<T, BFloat16>;
  static constexpr int kSquareDepth = kTurnsPairs ? 2 * kLanes : kWordVectorElements;

  TILEWRIGHT_INLINE static void pack_square(const T* from, ptrdiff_t stride, Word* to) {
    std::conditional_t<kTurnsPairs, Bits, Words> square[kLanes];
    TILEWRIGHT_UNROLL
    for (int c = 0; c < kLanes; ++c, from += stride) {
      if constexpr (kTurnsPairs) {
        square[c] = load<Bits>(from);
      } else {
        square[c] = load_words(from);
      }
    }
    transpose(square);
    TILEWRIGHT_UNROLL
    for (int word = 0; word < kLanes; ++word) {
      if constexpr (kTurnsPairs) {
        store(to + 2 * word * kPanelLanes, square[word] << 16);
        store(to + (2 * word + 1) * kPanelLanes, square[word] & 0xFFFF0000);
      } else {
        store(to + word * kPanelLanes, square[word]);
      }
    }
  }

  const T* data_;
  ptrdiff_t stride_;
};

/// to[depth word][lane], from `depths` rows of `columns` elements. `row(d)` gives their addresses.
template <class T, class Locate>
TILEWRIGHT_INLINE void pack_rows_across(const Locate& row, int depths, int columns, Word* to) {
  int d = 0;
  for (; columns == kPanelLanes && d + kPack <= depths; d += kPack, to += kPanelLanes) {
    const T* from[kPack];
    for (int p = 0; p < kPack; ++p) from[p] = row(d + p);
    TILEWRIGHT_UNROLL
    for (int c = 0; c < kPanelLanes; c += kLanes) {
      if constexpr (kPack == 2) {
        store(to + c, widen(load<Halves>(from[0] + c)) | widen(load<Halves>(from[kPack - 1] + c)) << 16);
      } else {
        store(to + c, load_words(from[0] + c));
      }
    }
  }
  for (; d < depths; d += kPack, to += kPanelLanes) {
    for (int c = 0; c < columns; c += kLanes) {
      Reals group[kPack] = {};
      for (int p = 0; p < kPack && d + p < depths; ++p) group[p] = load_reals(row(d + p) + c, columns - c);
      store(to + c, words_across(group));
    }
  }
}

/// [depth][column]
template <class T>
class WeightsAcrossDepth {
 public:
  using Element = T;
  static constexpr bool kAlongDepth = false;
  static constexpr int kFewRows = 8;

  WeightsAcrossDepth(const Weights& weights, int expert)
      : data_(reinterpret_cast<const T*>(weights.values.address(expert))), stride_(weights.values.strides[2]) {}

  [[nodiscard]] const T* at(int depth, int column) const { return data_ + depth * stride_ + column; }
  [[nodiscard]] ptrdiff_t stride() const { return stride_; }

  void pack(const Patch& patch, Word* panel) const {
    const auto row = [from = at(patch.depth, patch.column), stride = stride_](int d) { return from + d * stride; };
    pack_rows_across<T>(row, patch.depths, patch.columns, panel);
  }

  [[nodiscard]] Runs memory_of(const Patch& patch) const {
    return {reinterpret_cast<const char*>(at(patch.depth, patch.column)), stride_ * ptrdiff_t{sizeof(T)}, patch.depths,
            patch.columns * int{sizeof(T)}};
  }

 private:
  const T* data_;
  ptrdiff_t stride_;
};
