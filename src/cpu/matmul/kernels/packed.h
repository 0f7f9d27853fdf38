// Products of many rows, at the speed of the multipliers: weights pass through the first-level cache a panel at a time.
#pragma once

/// Rows as [block of depth][row][kBlockWords], which is the order in which they are read.
inline void pack_blocks(const Rows& rows, Word* to) {
  visit_activations(rows.dtype, [&]<class T>(T) {
    for (int r = 0; r < rows.count; ++r) {
      const T* from = rows.row<T>(r);
      for (int first = 0; first < rows.width; first += kBlockDepth) {
        Word* block = to + (ptrdiff_t{first / kBlockDepth} * rows.count + r) * kBlockWords;
        const int depths = std::min(kBlockDepth, rows.width - first);
        for (int d = 0; d < depths; d += kWordVectorElements)
          store(block + d / kPack, load_words(from + first + d, depths - d));
      }
    }
  });
}

/// Cuts weights into patches of Columns, as large as a panel. They follow the order of memory, in bands of the depth.
template <int Columns>
class PatchWalk {
 public:
  static constexpr int kDepth = kBlockDepth * kPanelLanes / Columns;

  PatchWalk(const Patch& whole, int band) : whole_(whole), band_(static_cast<int>(round_up(band, kDepth))) {}

  [[nodiscard]] bool has_ended() const { return top_ >= whole_.depths; }

  TILEWRIGHT_INLINE Patch take() {
    const Patch patch{whole_.column + column_, std::min(Columns, whole_.columns - column_), depth_,
                      std::min(kDepth, whole_.depths - depth_)};
    if (depth_ += kDepth; depth_ >= std::min(top_ + band_, whole_.depths)) {
      column_ = column_ + Columns < whole_.columns ? column_ + Columns : 0;
      depth_ = top_ += column_ == 0 ? band_ : 0;
    }
    return patch;
  }

 private:
  Patch whole_;
  int band_;
  int top_ = 0;
  int column_ = 0;
  int depth_ = 0;
};

/// For each patch, calls `pack(patch)` and then `multiply_rows(patch, first, count)` for up to `rows_per_call` rows at
/// a time. Between those calls, a share of the patch that is Lead ahead is asked for.
template <int Columns = kPanelLanes, int Lead = 1, class Reader, class Pack, class MultiplyRows>
void visit_patches(const Reader& weights, int rows, int rows_per_call, const Patch& whole, const Pack& pack,
                   const MultiplyRows& multiply_rows) {
  const auto calls = static_cast<int>(ceil_div(rows, rows_per_call));
  // A band's part of x stays in the second-level cache.
  PatchWalk<Columns> walk(whole, kBlockDepth * (Reader::kAlongDepth ? std::max(4, 512 / rows) : 1));
  PatchWalk<Columns> ahead = walk;
  for (int n = 0; n < Lead; ++n) ahead.take();
  while (!walk.has_ended()) {
    const Patch patch = walk.take();
    pack(patch);
    Runs next = ahead.has_ended() ? Runs{} : weights.memory_of(ahead.take());
    const auto share = static_cast<int>(ceil_div(next.lines(), calls));
    for (int row = 0; row < rows; row += rows_per_call) {
      next.prefetch(share);
      multiply_rows(patch, row, std::min(rows_per_call, rows - row));
    }
  }
}

template <class Reader>
void multiply_packed(const Reader& weights, const Word* x, int rows, const Patch& whole, Word* panel, Sums sums) {
  visit_patches(
      weights, rows, rows_per_product(12), whole, [&](const Patch& patch) { weights.pack(patch, panel); },
      [&](const Patch& patch, int row, int count) {
        multiply<Order::RowMajor>({.a = x + (ptrdiff_t{patch.depth / kBlockDepth} * rows + row) * kBlockWords,
                                   .a_stride = kBlockWords,
                                   .b = panel,
                                   .b_stride = kPanelLanes,
                                   .c = sums[row] + (patch.column - whole.column),
                                   .c_stride = sums.stride,
                                   .rows = count,
                                   .vectors = vectors_in(patch.columns),
                                   .depth = words_in(patch.depths),
                                   .update = patch.depth == 0 ? Update::Store : Update::Add});
      });
}
