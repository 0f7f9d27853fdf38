// The pieces into which products are cut.
#pragma once

/// A panel of kPanelLanes columns and this depth takes half of the smallest first-level cache.
constexpr int kBlockWords = 16384 / (kPanelLanes * sizeof(Word));
constexpr int kBlockDepth = kBlockWords * kPack;

/// A strip has as many words, for few columns. It lies as [step of one vector][column].
constexpr bool kHasStrips = kLanes == 16;
constexpr int kStripColumns = std::max(2, kLanes / 2);

/// Step n of those that a load of PerLane elements per lane makes. `element(e)` gives element e of each lane.
template <int PerLane, class Element>
TILEWRIGHT_INLINE Words step_of(int n, const Element& element) {
  Reals values[kPack];
  TILEWRIGHT_UNROLL
  for (int p = 0; p < kPack; ++p) values[p] = element(n + p * PerLane / kPack);
  return words_across(values);
}

/// Part of an expert's weights.
struct Patch {
  int column;
  int columns;
  int depth;
  int depths;
};

/// A task's sums, as [row][column]. Each row has room for whole multiples of kColumnUnit.
struct Sums {
  Real* data;
  ptrdiff_t stride;

  Real* operator[](int row) const { return data + row * stride; }
};

/// Evenly spaced runs of memory, asked for a few lines at a time so that they arrive during arithmetic.
struct Runs {
  const char* next = nullptr;
  ptrdiff_t step = 0;
  int count = 0;
  int bytes = 0;
  int done = 0;  ///< Bytes of the next run

  [[nodiscard]] int lines() const { return count * static_cast<int>(ceil_div(bytes, 64)); }

  TILEWRIGHT_INLINE void prefetch(int lines) {
    for (; lines > 0 && count > 0; --count, next += step, done = 0) {
      for (; done < bytes && lines > 0; done += 64, --lines) __builtin_prefetch(next + done, 0, 2);
      if (done < bytes) return;
    }
  }
};

/// The dtypes of activations that reach this build.
template <class Visitor>
void visit_activations(DType dtype, const Visitor& visit) {
  if constexpr (kPack > 1) {
    visit(BFloat16{});
  } else {
    visit_result(dtype, visit);
  }
}
