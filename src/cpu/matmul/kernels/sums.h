// Sums over rows: of their outer products, which gives the gradient of weights, and of the rows themselves.
#pragma once

template <class T>
class OuterProducts {
 public:
  OuterProducts(const OuterProductJob& job, Arena& arena)
      : job_(job),
        left_(arena.allocate<Word>(kBlockWords * kPanelLanes)),
        right_(arena.allocate<Word>(kBlockWords * kSide)),
        sums_(arena.allocate<Real>(kSide * kSide)) {}

  void run(int expert, int first_row, int first_column) {
    const int rows = std::min(kSide, static_cast<int>(job_.left.width()) - first_row);
    const int columns = std::min(kSide, static_cast<int>(job_.right.width()) - first_column);
    const int count = job_.groups.count(expert);
    T* const out = reinterpret_cast<T*>(job_.out.address(expert, first_row)) + first_column;
    const ptrdiff_t stride = job_.out.strides[1];
    for (int r = 0; count == 0 && r < rows; ++r) std::fill_n(out + r * stride, columns, T{});
    for (int done = 0; done < count; done += kBlockDepth) {
      const int depths = std::min(kBlockDepth, count - done);
      locate(job_.right, job_.groups.begin(expert) + done, depths, first_column, columns);
      for (int c = 0; c < columns; c += kPanelLanes) pack(depths, c, columns, right_ + c * words_in(depths));
      locate(job_.left, job_.groups.begin(expert) + done, depths, first_row, rows);
      for (int r = 0; r < rows; r += kPanelLanes) {
        pack(depths, r, rows, left_);
        for (int c = 0; c < columns; c += kPanelLanes) {
          // Sums that need not wait for more rows stay in the first-level cache.
          Real* sums = sums_ + (count <= kBlockDepth ? 0 : r * kSide + c * kPanelLanes);
          add_square({c, std::min(kPanelLanes, columns - c), done, depths}, std::min(kPanelLanes, rows - r), sums,
                     done + depths == count ? out + r * stride + c : nullptr);
        }
      }
    }
  }

 private:
  static constexpr int kSide = OuterProductJob::kSide;

  void locate(const matmul::Matrix& matrix, int position, int count, int column, int columns) {
    for (int n = 0; n < count; ++n) {
      rows_[n] = reinterpret_cast<const T*>(job_.groups.row(matrix, position + n)) + column;
      for (int c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(rows_[n] + c, 0, 2);
    }
  }

  void pack(int depths, int column, int end, Word* to) const {
    pack_rows_across<T>([&](int d) { return rows_[d] + column; }, depths, std::min(kPanelLanes, end - column), to);
  }

  /// Also writes the sums to `out`, unless that is null. It is in no cache, so it is asked for during the product.
  void add_square(const Patch& patch, int rows, Real* sums, T* out) const {
    const ptrdiff_t stride = job_.out.strides[1];
    Runs result{reinterpret_cast<const char*>(out), stride * ptrdiff_t{sizeof(T)}, out != nullptr ? rows : 0,
                patch.columns * int{sizeof(T)}};
    result.prefetch(result.lines());
    multiply<Order::DepthMajor>({.a = left_,
                                 .a_stride = kPanelLanes,
                                 .b = right_ + patch.column * words_in(patch.depths),
                                 .b_stride = kPanelLanes,
                                 .c = sums,
                                 .c_stride = kPanelLanes,
                                 .rows = rows,
                                 .vectors = vectors_in(patch.columns),
                                 .depth = words_in(patch.depths),
                                 .update = patch.depth == 0 ? Update::Store : Update::Add});
    for (int n = 0; out != nullptr && n < rows; ++n)
      store_row(out + n * stride, sums + n * kPanelLanes, patch.columns, 1);
  }

  const OuterProductJob& job_;
  Word* left_;
  Word* right_;
  Real* sums_;
  const T* rows_[kBlockDepth] = {};
};

inline void sum_outer_products(const OuterProductJob& job) {
  constexpr int kSide = OuterProductJob::kSide;
  const int64_t down = ceil_div(job.left.width(), kSide);
  const int64_t across = ceil_div(job.right.width(), kSide);
  Arena arena;
  visit_activations(job.out.dtype, [&]<class T>(T) {
    OuterProducts<T> worker(job, arena);
    while (const auto task = job.queue.next()) {
      // Threads take turns among experts. If they shared a fresh huge page, each would clear a copy of it.
      const int64_t first = *task / (job.threads * down * across) * job.threads;
      const int64_t experts = std::min<int64_t>(job.threads, job.out.sizes[0] - first);
      const int64_t number = *task - first * down * across;
      worker.run(static_cast<int>(first + number % experts), static_cast<int>(number / experts / across) * kSide,
                 static_cast<int>(number / experts % across) * kSide);
    }
  });
}

inline void sum_rows(std::span<const Term> terms, int width, DType dtype, char* out) {
  constexpr int kPiece = 1024;
  // Sums of this many terms are added to the total, so that a long list loses little to rounding.
  constexpr size_t kTerms = 16;
  visit_activations(dtype, [&]<class T>(T) {
    for (int first = 0; first < width; first += kPiece) {
      const int count = std::min(kPiece, width - first);
      Real totals[kPiece];
      std::fill_n(totals, round_up(count, kLanes), Real{0});
      for (size_t n = 0; n < terms.size(); n += kTerms) {
        const auto some = terms.subspan(n, std::min(kTerms, terms.size() - n));
        for (int c = 0; c < count; c += kLanes) {
          Reals sum{};
          for (const auto& [row, factor] : some) {
            const Reals values = load_reals(reinterpret_cast<const T*>(row) + first + c, count - c);
            sum = multiply_add(values, splat<Reals>(static_cast<Real>(factor)), sum);
          }
          store(totals + c, load<Reals>(totals + c) + sum);
        }
      }
      store_row(reinterpret_cast<T*>(out) + first, totals, count, 1);
    }
  });
}

inline double dot_rows(const char* a, const char* b, int width, DType dtype) {
  Reals sum{};
  visit_activations(dtype, [&]<class T>(T) {
    const auto at = [width](const char* row, int c) {
      return load_reals(reinterpret_cast<const T*>(row) + c, width - c);
    };
    for (int c = 0; c < width; c += kLanes) sum = multiply_add(at(a, c), at(b, c), sum);
  });
  return sum_lanes(sum);
}
