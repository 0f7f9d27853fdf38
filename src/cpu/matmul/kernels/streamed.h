// Products of a few rows, at the speed of memory: each weight is multiplied as it is read.
#pragma once

constexpr int kStreamRows = 4;

/// Calls `visit(rows as a constant)`.
template <int Most = kStreamRows, class Visitor>
TILEWRIGHT_INLINE void with_constant(int rows, const Visitor& visit) {
  if (rows >= Most) return visit(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(rows, visit);
}

/// Left to itself, GCC puts additions to one sum next to each other, where each waits for the last.
TILEWRIGHT_INLINE void keep_order() { asm volatile(""); }

/// For weights along the depth, which then lies along the lanes: each pair of a row and a column has a vector of sums.
template <class Reader>
class DotStream {
 public:
  static ptrdiff_t stride_for(int depth) { return padded_stride(static_cast<int>(round_up(depth, kStep) / kPack)); }
  static void arrange(const Rows& rows, Word* to) { Reader::arrange(rows, to, stride_for(rows.width)); }

  DotStream(const Reader& weights, const Word* x, int rows, int depth)
      : weights_(weights), x_(x), stride_(stride_for(depth)), rows_(rows), depth_(depth) {}

  /// Prefetchers do best on a few long streams. So columns that are multiplied together lie far apart, and each is
  /// followed by its neighbour in memory.
  void run(int first_column, int columns, Sums sums) {
    const int streams = rows_ == 1 ? kColumnsAlone : kColumns;
    const auto apart = static_cast<int>(ceil_div(columns, streams));
    // Passes take turns in short chunks, so that the streams never pause for long.
    const auto chunk =
        static_cast<int>(rows_ <= 2 ? depth_ : round_up(ceil_div(depth_, ceil_div(depth_, kChunk)), kStep));
    for (int first = 0; first < apart; ++first) {
      for (int c = 0; c < streams; ++c) {
        columns_[c] = weights_.column(first_column + std::min(first + c * apart, columns - 1));
      }
      for (int begin = 0; begin < depth_; begin += chunk) {
        for (int row = 0, height = 0; row < rows_; row += height) {
          // Three rows take as long as four, so an odd one goes with four others.
          height = std::min(rows_ - row, kStreamRows + (rows_ - row) % 2);
          with_constant<kStreamRows + 1>(height,
                                         [&](auto count) { add<count>(row, begin, std::min(begin + chunk, depth_)); });
        }
      }
      for (int n = 0; n < rows_ * streams; n += kLanes) {
        Reals some[kLanes];
        TILEWRIGHT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) some[lane] = partial_[n + lane];
        Real totals[kLanes];
        store(totals, sum_each(some));
        for (int pair = n; pair < std::min(n + kLanes, rows_ * streams); ++pair) {
          sums[rows_ == 1 ? 0 : pair / kColumns][first + (pair & (streams - 1)) * apart] = totals[pair - n];
        }
      }
    }
  }

 private:
  static constexpr int kStep = Reader::kStepElements;
  /// A single row has registers for more streams.
  static constexpr int kColumns = 4, kColumnsAlone = 8;
  static constexpr int kChunk = 768;
  static constexpr int kAhead = 4 * kStep;

  template <int Rows>
  void add(int row, int begin, int end) {
    constexpr int kAcross = Rows == 1 ? kColumnsAlone : (Rows == 2 || kAccumulators >= 16 ? kColumns : kColumns / 2);
    for (int c = 0; c < kColumns; c += kAcross) add_columns<Rows, kAcross>(row, c, begin, end);
  }

  template <int Rows, int Columns>
  [[gnu::noinline]] void add_columns(int row, int slot, int begin, int end) {
    typename Reader::Column from[Columns];
    Reals sums[Rows][Columns];
    Reals* const partial = partial_ + row * kColumns + slot;
    TILEWRIGHT_UNROLL
    for (int c = 0; c < Columns; ++c) {
      from[c] = columns_[slot + c];
      TILEWRIGHT_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][c] = begin == 0 ? Reals{} : partial[r * kColumns + c];
    }
    const Word* x = x_ + row * stride_ + begin / kPack;
    const ptrdiff_t stride = stride_;
    const auto step = [&](int d, auto is_last) __attribute__((always_inline)) {
      TILEWRIGHT_UNROLL
      for (int piece = 0; piece < Reader::kPieces; ++piece) {
        Words words[Columns][Reader::kPieceWords];
        TILEWRIGHT_UNROLL
        for (int c = 0; c < Columns; ++c) {
          if constexpr (is_last) {
            from[c].load_last(d, piece, end - d, words[c]);
          } else {
            if (piece == 0) from[c].prefetch(d + kAhead);
            from[c].load(d, piece, words[c]);
          }
        }
        TILEWRIGHT_UNROLL
        for (int w = 0; w < Reader::kPieceWords; ++w, x += kLanes) {
          TILEWRIGHT_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const auto left = in_register(load<Words>(x + r * stride));
            TILEWRIGHT_UNROLL
            for (int c = 0; c < Columns; ++c) sums[r][c] = in_register(dot(left, words[c][w], sums[r][c]));
            keep_order();
          }
        }
      }
    };
    int d = begin;
    for (; d + kStep <= end; d += kStep) step(d, std::false_type{});
    if (d < end) [[unlikely]]
      step(d, std::true_type{});
    TILEWRIGHT_UNROLL
    for (int n = 0; n < Rows * Columns; ++n)
      partial[n / Columns * kColumns + n % Columns] = sums[n / Columns][n % Columns];
  }

  Reals partial_[round_up(Reader::kFewRows * kColumns + kColumnsAlone, kLanes)] = {};
  Reader::Column columns_[kColumnsAlone] = {};
  const Reader& weights_;
  const Word* x_;
  ptrdiff_t stride_;
  int rows_;
  int depth_;
};

/// For weights across the depth: columns lie along the lanes, and a few depths at a time sweep over all of them.
/// Those depths lie far apart, so that each is a long stream.
template <class Reader>
class SweepStream {
 public:
  static ptrdiff_t stride_for(int depth) { return padded_stride(depth); }

  static void arrange(const Rows& rows, Word* to) {
    for (int r = 0; r < rows.count; ++r, to += stride_for(rows.width)) {
      for (int d = 0; d < rows.width; d += kLanes) store(to + d, load_reals(rows.row<T>(r) + d, rows.width - d));
    }
  }

  SweepStream(const Reader& weights, const Word* x, int rows, int depth)
      : weights_(weights), x_(x), stride_(stride_for(depth)), rows_(rows), depth_(depth) {}

  void run(int first_column, int columns, Sums sums) const {
    const auto padded = static_cast<int>(round_up(columns, 2 * kLanes));
    for (int row = 0; row < rows_; ++row) std::fill_n(sums[row], padded, Real{0});
    for (int d = 0; d < apart_; ++d) {
      for (int row = 0; row < rows_; row += kStreamRows) {
        with_constant(rows_ - row, [&](auto count) {
          sweep<count>({first_column, columns, d, static_cast<int>(ceil_div(depth_ - d, apart_))}, row, sums);
        });
      }
    }
    if constexpr (std::is_same_v<T, BFloat16>) {
      for (int row = 0; row < rows_; ++row) restore_order(DType::BFloat16, sums[row], padded);
    }
  }

 private:
  using T = Reader::Element;
  static constexpr int kDepths = 8;
  static constexpr int kAhead = 256 / sizeof(T);

  template <int Rows>
  [[gnu::noinline]] void sweep(const Patch& patch, int row, Sums sums) const {
    constexpr int kWide = std::clamp(kAccumulators / Rows / 2, 1, 2);
    const Word* x = x_ + row * stride_ + patch.depth;
    const ptrdiff_t x_stride = stride_;
    const ptrdiff_t stride = weights_.stride() * apart_;
    const ptrdiff_t apart = apart_;
    const auto pass = [&](int column, auto steps, auto is_last) __attribute__((always_inline)) {
      constexpr int kSteps = decltype(steps)::value;
      Reals added[Rows][2 * kSteps] = {};
      const ptrdiff_t ahead = kAhead + (column + kAhead < patch.columns ? 0 : weights_.stride() - patch.columns);
      const T* from = weights_.at(patch.depth, patch.column + column);
      for (int d = 0; d < patch.depths; ++d, from += stride) {
        Reals values[2 * kSteps];
        TILEWRIGHT_UNROLL
        for (int s = 0; s < kSteps; ++s) {
          if constexpr (is_last) {
            load_unordered(Padded<T, 2 * kLanes>(from, std::min(patch.columns - column, 2 * kLanes)).values, values);
          } else {
            if (s * 2 * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(from + ahead + s * 2 * kLanes, 0, 2);
            load_unordered(from + s * 2 * kLanes, values + 2 * s);
          }
        }
        TILEWRIGHT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto left = splat<Reals>(load<Real>(x + r * x_stride + d * apart));
          TILEWRIGHT_UNROLL
          for (int v = 0; v < 2 * kSteps; ++v) added[r][v] = multiply_add(left, values[v], added[r][v]);
        }
      }
      write_sums(added, sums[row] + column, sums.stride,
                 [](Reals sum, const Real* old, int) { return load<Reals>(old) + sum; });
    };
    int column = 0;
    for (; column + kWide * 2 * kLanes <= patch.columns; column += kWide * 2 * kLanes) {
      pass(column, std::integral_constant<int, kWide>{}, std::false_type{});
    }
    for (; column < patch.columns; column += 2 * kLanes)
      pass(column, std::integral_constant<int, 1>{}, std::true_type{});
  }

  const Reader& weights_;
  const Word* x_;
  ptrdiff_t stride_;
  int rows_;
  int depth_;
  int apart_ = static_cast<int>(ceil_div(depth_, kDepths));
};

template <class Reader>
using Stream = std::conditional_t<Reader::kAlongDepth, DotStream<Reader>, SweepStream<Reader>>;
