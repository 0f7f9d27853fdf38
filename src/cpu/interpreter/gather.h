// Loads from captured tensors. Tables nearly always have their keys consecutive, and then whole vectors can be read.
#pragma once

/// Reads the element at each offset of `step.in[0]` as a T, or with AsMask as 0 or -1.
template <class Int, class T, bool AsMask, class Stored>
class Gather {
 public:
  Gather(const Step<Int>& step, const Stored* elements)
      : offsets_(step.in[0]),
        lane_step_(offsets_.vector_step == 0 ? 0 : sizeof(Int)),
        elements_(elements),
        out_(reinterpret_cast<T*>(step.out)) {}

  void run(int rows) const {
    int row = 0;
    if constexpr (kHasVectors) {
      const int whole = lane_step_ == 0 ? 0 : rows / kLanes * kLanes;
      if (whole > 0 && consecutive(whole, 1, 0)) {
        for (; row < whole; row += kLanes) transpose_squares(row);
      } else if (lane_step_ != 0 && consecutive(rows, 0, 1)) {
        for (; row < rows; ++row) copy_row(row);
      }
    }
    for (int lane = 0; row < rows && lane < kPanelLanes; ++lane) {
      TILEWRIGHT_PRAGMA(GCC unroll 4)
      for (int r = row; r < rows; ++r) {
        const Stored element = elements_[offset(r, lane)];
        out_[r * kPanelLanes + lane] = AsMask ? (element != 0 ? -1 : 0) : static_cast<T>(element);
      }
    }
  }

 private:
  using V = Vector<T, kLanes>;
  static constexpr bool kHasVectors =
      sizeof(Int) == 4 && (AsMask || (std::is_floating_point_v<T> && sizeof(Stored) > 1));

  [[nodiscard]] const char* offset_address(int row, int lane) const {
    return offsets_.data + ptrdiff_t{row} * offsets_.row_step + lane * lane_step_;
  }
  [[nodiscard]] Int offset(int row, int lane) const { return load<Int>(offset_address(row, lane)); }

  /// Whether offsets grow by one from row to row, or else from lane to lane within each vector.
  [[nodiscard]] bool consecutive(int rows, int by_row, int by_lane) const {
    if (offset(by_row, by_lane) != offset(0, 0) + 1) return false;
    Bits lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Bits differences{};
    for (int row = 0; row < rows; ++row) {
      TILEWRIGHT_UNROLL
      for (int lane = 0; lane < kPanelLanes; lane += kLanes) {
        const Bits expected = by_row != 0 ? load<Bits>(offset_address(0, lane)) + row : lanes + offset(row, lane);
        differences |= load<Bits>(offset_address(row, lane)) ^ expected;
      }
    }
    return !any(differences);
  }

  TILEWRIGHT_INLINE static V read(const Stored* from) {
    if constexpr (AsMask) {
      return reinterpret<V>(widen(reinterpret<Halves>(widen(load<Vector<int8_t, kLanes>>(from))))) != 0;
    } else {
      return load_reals(from);
    }
  }

  void transpose_squares(int row) const {
    // A panel's rows are too many streams for the hardware to prefetch.
    constexpr int kNextTile = 128;
    for (int first = 0; first < kPanelLanes; first += kLanes) {
      V square[kLanes];
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const Stored* from = elements_ + offset(row, first + n);
        square[n] = read(from);
        __builtin_prefetch(from + kNextTile, 0, 2);
      }
      transpose(square);
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kLanes; ++n) store(out_ + (row + n) * kPanelLanes + first, square[n]);
    }
  }

  void copy_row(int row) const {
    for (int lane = 0; lane < kPanelLanes; lane += kLanes)
      store(out_ + row * kPanelLanes + lane, read(elements_ + offset(row, lane)));
  }

  const Operand offsets_;
  const ptrdiff_t lane_step_;
  const Stored* const elements_;
  T* const out_;
};

template <class T, bool AsMask, class Int, class Stored>
[[gnu::noinline]] Operand gather(const Step<Int>& step, const Stored* elements) {
  Gather<Int, T, AsMask, Stored>(step, elements).run(step.rows);
  return step.template result<typename Step<Int>::template Of<T>>();
}
