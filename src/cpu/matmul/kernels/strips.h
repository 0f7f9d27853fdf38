// Products of some dozens of rows with weights along the depth, which stays along the lanes. Nothing is turned, and
// memory is read in long runs. The price is a sum across lanes for each result, and it takes 32 registers.
#pragma once

/// Short sums would be outweighed by their ends, and with more rows, turning the weights costs less than those do.
inline bool suits_strips(const Weights& weights, int rows) {
  return kHasStrips && unit_in_use() == nullptr && weights.along_depth() && weights.depth() >= 512 && rows <= 96;
}

template <class Reader>
class StripProduct {
 public:
  /// As [strip][group of rows][step][row], in the order in which the reader gives weights.
  static void arrange(const Rows& rows, Word* to) {
    visit_activations(rows.dtype, [&]<class T>(T) {
      for (int r = 0; r < rows.count; ++r) {
        const int first = r / kRows * kRows, height = std::min(kRows, rows.count - first);
        for (int top = 0; top < rows.width; top += kStripDepth) {
          const int depths = std::min(kStripDepth, rows.width - top);
          Word* next = to + offset_of(top, depths, rows.count, first) + (r - first) * kLanes;
          for (int d = 0; d < depths; d += kLoadDepths) {
            Words words[kLoadSteps];
            load_steps(rows.row<T>(r) + top + d, depths - d, words);
            TILEWRIGHT_UNROLL
            for (int n = 0; n < kLoadSteps; ++n, next += height * kLanes) store(next, words[n]);
          }
        }
      }
    });
  }

  static void run(const Reader& weights, const Word* x, int rows, const Patch& whole, Word* strip, Sums sums) {
    visit_patches<kStripColumns, std::max(2, kLoadSteps)>(
        weights, rows, kRows, whole, [&](const Patch& patch) { weights.copy(patch, strip); },
        [&](const Patch& patch, int row, int count) {
          with_constant<kRows>(count, [&](auto height) {
            add<height>(x + offset_of(patch.depth, patch.depths, rows, row), strip, steps_in(patch.depths),
                        {sums[row] + (patch.column - whole.column), sums.stride}, patch.depth == 0);
          });
        });
  }

 private:
  static constexpr int kRows = 3;
  static constexpr int kStripDepth = PatchWalk<kStripColumns>::kDepth;
  static constexpr int kLoadDepths = Reader::kPerLane * kLanes, kLoadSteps = Reader::kPerLane / kPack;

  static int steps_in(int depths) { return static_cast<int>(ceil_div(depths, kLoadDepths)) * kLoadSteps; }
  static ptrdiff_t offset_of(int top, int depths, int rows, int row) {
    return ptrdiff_t{top} / kPack * rows + ptrdiff_t{row} * steps_in(depths) * kLanes;
  }

  template <class T>
  TILEWRIGHT_INLINE static void load_steps(const T* from, int available, Words (&to)[kLoadSteps]) {
    if constexpr (kLoadSteps == 1) {
      to[0] = load_words(from, available);
    } else {
      constexpr int kCount = Reader::kPerLane;
      Reals values[kCount];
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kCount; ++n) values[n] = load_reals(from + n * kLanes, available - n * kLanes);
      // Lane l of vector n becomes element n of run l.
      TILEWRIGHT_UNROLL
      for (int round = 1; round < kCount; round *= 2) {
        Reals dealt[kCount];
        TILEWRIGHT_UNROLL
        for (int n = 0; n < kCount / 2; ++n) {
          dealt[n] = every_other<0>(values[2 * n], values[2 * n + 1]);
          dealt[kCount / 2 + n] = every_other<1>(values[2 * n], values[2 * n + 1]);
        }
        TILEWRIGHT_UNROLL
        for (int n = 0; n < kCount; ++n) values[n] = dealt[n];
      }
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kLoadSteps; ++n) to[n] = step_of<kCount>(n, [&](int code) { return values[code]; });
    }
  }

  template <int Rows>
  [[gnu::noinline]] static void add(const Word* x, const Word* strip, int steps, Sums sums, bool starts) {
    Reals parts[Rows][kStripColumns] = {};
    do {
      Words left[Rows];
      TILEWRIGHT_UNROLL
      for (int r = 0; r < Rows; ++r, x += kLanes) left[r] = load<Words>(x);
      TILEWRIGHT_UNROLL
      for (int c = 0; c < kStripColumns; ++c, strip += kLanes) {
        const auto right = in_register(load<Words>(strip));
        TILEWRIGHT_UNROLL
        for (int r = 0; r < Rows; ++r) parts[r][c] = dot(left[r], right, parts[r][c]);
        keep_order();
      }
    } while (--steps > 0);
    using Totals = Vector<Real, kStripColumns>;
    TILEWRIGHT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Reals halves = sum_each<kStripColumns / 2>(parts[r]);
      const Totals totals = lanes_from<0, kStripColumns>(halves) + lanes_from<kStripColumns, kStripColumns>(halves);
      store(sums[r], starts ? totals : load<Totals>(sums[r]) + totals);
    }
  }
};
