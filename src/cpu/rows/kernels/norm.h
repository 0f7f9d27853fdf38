// RMS norms. A row's first pass reads memory and its second the cache, while the next row is fetched.
#pragma once

namespace rows {

/// The factor of each element, padded, and in the order of T's blocks.
template <class T>
const Real* factors_of(const NormJob& job, Arena& arena) {
  const int64_t width = job.layout.width;
  Real* factors = arena.allocate<Real>(round_up(width, kRowPadding));
  const auto offset = splat<Reals>(job.unit_offset || !job.weight ? 1 : 0);
  if (!job.weight) {
    for (int64_t at = 0; at < width; at += kBlock) store_block(factors + at, {offset, offset});
    return factors;
  }
  visit_writable(job.weight.dtype, [&]<class W>(W) {
    const RowLayout::Operand operand{static_cast<char*>(job.weight.data), job.weight.dtype,
                                     job.weight.strides[0] * static_cast<int64_t>(sizeof(W))};
    const W* weight = Stage<W>(operand, width, arena).read(operand.data, 0, width);
    for_blocks(
        width, TILEWRIGHT_BLOCK_BODY(at, count) {
          Block block;
          if constexpr (std::is_same_v<W, T>) {
            block = load_block(weight + at, count);
          } else {
            const auto left = static_cast<int>(std::min<int64_t>(kBlock, width - at));
            block = {load_reals(weight + at, left),
                     left > kLanes ? load_reals(weight + at + kLanes, left - kLanes) : Reals{}};
            block = tamed(reorder<false, kSplit<T>>(block));
          }
          store_block(factors + at, block + Block{offset, offset});
        });
  });
  return factors;
}

/// Adds up `step(start, count, sums)` over a row, into Sums totals. Long rows are summed in stretches, for accuracy.
template <int Sums, class Step>
TILEWRIGHT_INLINE std::array<Real, Sums> sum_over(int64_t width, const Step& step) {
  constexpr int64_t kStretch = 4096;
  std::array<double, Sums> totals{};
  for (int64_t at = 0; at < width;) {
    const int64_t end = std::min(width, at + kStretch);
    Block even[Sums] = {};
    Block odd[Sums] = {};
    for (; at + kBlock + kBlock <= end; at += kBlock + kBlock) {
      step(at, Whole{}, even);
      step(at + kBlock, Whole{}, odd);
    }
    if (at + kBlock <= end) step(std::exchange(at, at + kBlock), Whole{}, even);
    if (at < end) step(at, static_cast<int>(end - at), odd);
    at = end;
    TILEWRIGHT_UNROLL
    for (int n = 0; n < Sums; ++n) totals[n] += sum_lanes((even[n] + odd[n]).first + (even[n] + odd[n]).second);
  }
  std::array<Real, Sums> result{};
  for (int n = 0; n < Sums; ++n) result[n] = static_cast<Real>(totals[n]);
  return result;
}

template <class T>
class NormKernel {
  using Job = NormJob;
  using Cursor = RowCursor<Job::kOperands>;

 public:
  NormKernel(const Job& job, Arena& arena)
      : layout_(job.layout),
        width_(layout_.width),
        rows_ahead_(ceil_div(kAhead, width_)),
        eps_(static_cast<Real>(job.eps)),
        per_element_(1 / static_cast<Real>(width_)),
        factors_(factors_of<T>(job, arena)),
        out_(layout_.operands[Job::kOut], width_, arena),
        input_(layout_.operands[Job::kInput], width_, arena),
        residual_(layout_.operands[Job::kResidual], width_, arena),
        sum_(layout_.operands[Job::kSum], width_, arena),
        grad_out_(layout_.operands[Job::kGradOut], width_, arena) {}

  void forward(Range range) const {
    // A short row is scaled after the next is measured, which hides the wait for its sum and its square root.
    const bool lags = width_ <= kAhead && !input_.is_buffered() && !sum_.is_buffered();
    Cursor row(layout_, range.begin);
    Measured waiting{};
    for (int64_t n = range.begin; n < range.end; ++n, row.next()) {
      const Measured current = measure(row);
      if (const Measured ready = lags ? std::exchange(waiting, current) : current; ready.x != nullptr) scale(ready);
    }
    if (lags) scale(waiting);
  }

  /// Adds to `weight_sums`, unless that is null.
  void backward(Range range, Real* weight_sums) const {
    const Real* factors = factors_;
    Cursor row(layout_, range.begin);
    for (int64_t n = range.begin; n < range.end; ++n, row.next()) {
      const T* x = input_.read(row[Job::kInput], 0, width_);
      const T* grad = grad_out_.read(row[Job::kGradOut], 0, width_);
      const auto [squares, dot] =
          sum_over<2>(width_, [&](int64_t at, auto count, Block* sums) __attribute__((always_inline)) {
            const Block value = load_block(x + at, count);
            sums[0] = fused(value, value, sums[0]);
            sums[1] = fused(load_block(grad + at, count) * load_block(factors + at), value, sums[1]);
          });
      const Real inverse = inverse_rms(squares);
      const auto inverses = splat<Reals>(inverse);
      const auto along = splat<Reals>(-dot * inverse * per_element_);
      const T* grad_sum = residual_.read(row[Job::kResidual], 0, width_);
      const T* next_x = ahead(row, Job::kInput);
      const T* next_grad = ahead(row, Job::kGradOut);
      T* out = out_.target(row[Job::kOut], 0);
      for_blocks(
          width_, TILEWRIGHT_BLOCK_BODY(at, count) {
            prefetch_block(next_x, at);
            prefetch_block(out, at + kAhead);
            prefetch_block(next_grad, at);
            const Block normed = load_block(x + at, count) * inverses;
            const Block upstream = load_block(grad + at, count);
            if (weight_sums != nullptr)
              store_block(weight_sums + at, fused(upstream, normed, load_block(weight_sums + at)));
            const Block result = fused(normed, {along, along}, upstream * load_block(factors + at)) * inverses;
            store_block(out + at, grad_sum != nullptr ? result + load_block(grad_sum + at, count) : result, count);
          });
      out_.commit(row[Job::kOut], 0, width_);
    }
  }

 private:
  /// How far ahead to fetch, in elements.
  static constexpr int kAhead = 512;

  struct Measured {
    const T* x;
    const T* next;
    char* out;
    Real inverse;
  };

  TILEWRIGHT_INLINE Measured measure(const Cursor& row) const {
    const T* x = input_.read(row[Job::kInput], 0, width_);
    const Real inverse = inverse_rms(row[Job::kResidual] != nullptr ? add_residual(row, x) : sum_squares(x));
    if (row[Job::kInverseRms] != nullptr) store(row[Job::kInverseRms], inverse);
    return {x, ahead(row, Job::kInput), row[Job::kOut], inverse};
  }

  TILEWRIGHT_INLINE void scale(Measured row) const {
    const Real* factors = factors_;
    const auto inverse = splat<Reals>(row.inverse);
    T* out = out_.target(row.out, 0);
    for_blocks(
        width_, TILEWRIGHT_BLOCK_BODY(at, count) {
          prefetch_block(row.next, at);
          prefetch_block(out, at + kAhead);
          store_block(out + at, load_block(row.x + at, count) * inverse * load_block(factors + at), count);
        });
    out_.commit(row.out, 0, width_);
  }

  [[nodiscard]] TILEWRIGHT_INLINE Real inverse_rms(Real squares) const {
    return 1 / std::sqrt(squares * per_element_ + eps_);
  }

  /// Where a row that comes soon probably is.
  TILEWRIGHT_INLINE const T* ahead(const Cursor& row, Job::Operand operand) const {
    return std::bit_cast<const T*>(std::bit_cast<intptr_t>(row[operand]) +
                                   layout_.operands[operand].steps[0] * rows_ahead_);
  }

  TILEWRIGHT_INLINE Real sum_squares(const T* x) const {
    return sum_over<1>(width_, [&](int64_t at, auto count, Block* sums) __attribute__((always_inline)) {
      const Block value = load_block(x + at, count);
      sums[0] = fused(value, value, sums[0]);
    })[0];
  }

  /// Points `x` to the sum, and returns its squares.
  Real add_residual(const Cursor& row, const T*& x) const {
    const T* input = x;
    const T* residual = residual_.read(row[Job::kResidual], 0, width_);
    T* sum = sum_.target(row[Job::kSum], 0);
    for_blocks(
        width_, TILEWRIGHT_BLOCK_BODY(at, count) {
          store_block(sum + at, load_block(input + at, count) + load_block(residual + at, count), count);
        });
    sum_.commit(row[Job::kSum], 0, width_);
    x = sum;
    return sum_squares(sum);
  }

  const RowLayout& layout_;
  int64_t width_;
  int64_t rows_ahead_;
  Real eps_;
  Real per_element_;
  const Real* factors_;
  Stage<T> out_, input_, residual_, sum_, grad_out_;
};

inline void norm(const NormJob& job, Range range) {
  Arena arena;
  visit_rows(job.layout, [&]<class T>(T) { NormKernel<T>(job, arena).forward(range); });
}

inline void norm_backward(const NormJob& job, const WeightSums& weight, Range parts) {
  Arena arena;
  const int64_t padded = round_up(job.layout.width, kRowPadding);
  const auto start_of = [&](int64_t part) { return std::min(job.layout.rows, part * weight.rows_per_part); };
  visit_rows(job.layout, [&]<class T>(T) {
    const NormKernel<T> kernel(job, arena);
    if (weight.sums == nullptr) return kernel.backward({start_of(parts.begin), start_of(parts.end)}, nullptr);
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      Real* sums = static_cast<Real*>(weight.sums) + part * padded;
      std::fill_n(sums, padded, 0);
      kernel.backward({start_of(part), start_of(part + 1)}, sums);
    }
  });
}

inline void finish_weight_gradient(const NormJob& job, const WeightSums& weight) {
  const int64_t width = job.layout.width;
  const int64_t padded = round_up(width, kRowPadding);
  auto* total = static_cast<Real*>(weight.sums);
  for (int64_t part = 1; part < weight.parts; ++part) {
    for (int64_t at = 0; at < width; at += kBlock) {
      store_block(total + at, load_block(total + at) + load_block(total + part * padded + at));
    }
  }
  for (int64_t at = 0; job.layout.operands[0].dtype == DType::BFloat16 && at < width; at += kBlock) {
    store_block(total + at, reorder<true, false>(load_block(total + at)));
  }
  visit_writable(job.grad_weight.dtype, [&]<class W>(W) {
    for (int64_t at = 0; at < width; at += kLanes) {
      const auto left = static_cast<int>(std::min<int64_t>(kLanes, width - at));
      store_reals(static_cast<W*>(job.grad_weight.data) + at, load<Reals>(total + at), left);
    }
  });
}

}  // namespace rows
