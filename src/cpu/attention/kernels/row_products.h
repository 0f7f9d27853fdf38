// Products of a few rows with keys or values that are read where they lie, with the head dimension along the lanes.
#pragma once

/// Elements are taken two vectors at a time, in the order of `load_unordered`.
constexpr int kStepElements = 2 * kLanes;
constexpr int kStepWords = 2 / kPack;

/// Asks for rows one at a time, so that memory stays busy during arithmetic on the rows before them. It takes all
/// heads of a row before the next, which is their order in memory.
class Prefetcher {
 public:
  Prefetcher(const Rows& rows, int heads, int64_t head_bytes)
      : next_(rows.pointers),
        end_(rows.pointers + rows.count),
        step_(head_bytes),
        last_((heads - 1) * head_bytes),
        bytes_(rows.width * size_of(rows.dtype)) {}

  TILEWRIGHT_INLINE void fetch_row() {
    if (next_ == end_) return;
    const char* row = *next_ + offset_;
    for (int at = 0; at < bytes_; at += 64) __builtin_prefetch(row + at, 0, 2);
    next_ += offset_ == last_ ? 1 : 0;
    offset_ = offset_ == last_ ? 0 : offset_ + step_;
  }

 private:
  char* const* next_;
  char* const* end_;
  int64_t offset_ = 0;
  int64_t step_;
  int64_t last_;
  int bytes_;
};

/// Rows of a matrix in scratch memory.
template <class T>
struct Strided {
  T* data;
  ptrdiff_t stride;

  T* operator[](int row) const { return data + row * stride; }
  [[nodiscard]] Strided from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

/// Calls `visit(rows as a constant, first row)` for groups of four, two and one.
template <int Group = std::min(4, kLanes), class Visitor>
void in_groups(int row, int end, const Visitor& visit) {
  for (; row + Group <= end; row += Group) visit(std::integral_constant<int, Group>{}, row);
  if constexpr (Group > 1) in_groups<Group / 2>(row, end, visit);
}

/// scores[row][key], which is written in whole groups of up to kLanes keys.
/// There is one vector of sums per pair, for as many pairs as there are lanes, so that one reduction serves them all.
template <class T, int Group>
[[gnu::noinline]] void multiply_keys(Strided<Word> queries, Rows keys, Strided<Real> scores, Prefetcher& prefetcher) {
  constexpr int kKeys = kLanes / Group;
  Prefetcher ahead = prefetcher;
  for (int key = 0; key < keys.count; key += kKeys) {
    const T* from[kKeys];
    TILEWRIGHT_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      from[k] = keys.row<T>(std::min(key + k, keys.count - 1));
      ahead.fetch_row();
    }
    Reals sums[kLanes] = {};
    const auto step = [&](int d, auto partial) __attribute__((always_inline)) {
      Words words[kKeys][kStepWords];
      TILEWRIGHT_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        if constexpr (partial) {
          load_unordered_words(Padded<T, kStepElements>(from[k] + d, keys.width - d).values, words[k]);
        } else {
          load_unordered_words(from[k] + d, words[k]);
        }
      }
      TILEWRIGHT_UNROLL
      for (int n = 0; n < kStepWords * Group; ++n) {
        const auto query = in_register(load<Words>(queries[n % Group] + d / kPack + n / Group * kLanes));
        TILEWRIGHT_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          Reals& sum = sums[n % Group * kKeys + k];
          sum = dot(query, words[k][n / Group], sum);
        }
      }
    };
    int d = 0;
    for (; d + kStepElements <= keys.width; d += kStepElements) step(d, std::false_type{});
    if (d < keys.width) [[unlikely]]
      step(d, std::true_type{});
    Real totals[kLanes];
    store(totals, sum_each(sums));
    TILEWRIGHT_UNROLL
    for (int r = 0; r < Group; ++r) std::memcpy(scores[r] + key, totals + r * kKeys, sizeof(Real) * kKeys);
  }
  prefetcher = ahead;
}

/// sums[row] += weights[row][key] times each value, from element `d` on, in passes of `Steps` steps and then fewer.
template <class T, int Group, int Steps = std::min(4, kAccumulators / Group / 2)>
[[gnu::noinline]] void add_values(Strided<Real> weights, Rows values, Strided<Real> sums, Prefetcher& prefetcher,
                                  int d = 0) {
  constexpr int kElements = Steps * kStepElements;
  Prefetcher ahead = prefetcher;
  const int passes = std::max(1, values.width / kElements);
  int credit = 0;
  const auto pass = [&](auto partial) __attribute__((always_inline)) {
    Reals added[Group][2 * Steps] = {};
    for (int key = 0; key < values.count; ++key) {
      if (--credit <= 0) {
        credit = passes;
        ahead.fetch_row();
      }
      const T* from = values.row<T>(key) + d;
      TILEWRIGHT_UNROLL
      for (int step = 0; step < Steps; ++step) {
        Reals value[2];
        if constexpr (partial) {
          load_unordered(Padded<T, kStepElements>(from, values.width - d).values, value);
        } else {
          load_unordered(from + step * kStepElements, value);
        }
        TILEWRIGHT_UNROLL
        for (int n = 0; n < 2 * Group; ++n) {
          Reals& sum = added[n / 2][2 * step + n % 2];
          sum = multiply_add(splat<Reals>(weights[n / 2][key]), value[n % 2], sum);
        }
      }
    }
    write_sums(added, sums[0] + d, sums.stride, [](Reals sum, const Real* old, int) { return load<Reals>(old) + sum; });
  };
  for (; d + kElements <= values.width; d += kElements) pass(std::false_type{});
  if constexpr (Steps == 1) {
    if (d < values.width) pass(std::true_type{});
  }
  prefetcher = ahead;
  if constexpr (Steps > 1) {
    if (d < values.width) add_values<T, Group, Steps / 2>(weights, values, sums, prefetcher, d);
  }
}
