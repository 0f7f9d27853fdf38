// The activations of a row that a CodeStream leaves out of its partial sums and multiplies by decoded weights instead.
// In a sum, a huge activation takes the low bits of its neighbors, and those are the result if its own weight is zero.
#pragma once

struct RowOutliers {
  /// So many cost about as much as the rest of the product.
  static constexpr int kMaxCount = 64;

  struct Outlier {
    int32_t depth;
    Real value;
  };

  /// The magnitude at which one activation adds as much rounding error as all the others together, or as the rounding
  /// of a 16-bit result. It is a multiple of the row's geometric mean, which outliers hardly move.
  static Real find_threshold(const Rows& rows, int row) {
    Reals logarithms{}, counts{};
    visit_activations(rows.dtype, [&]<class T>(T) {
      for (int d = 0; d < rows.width; d += kLanes) {
        const auto bits =
            reinterpret<Masks>(convert<float>(absolute(load_reals(rows.row<T>(row) + d, rows.width - d))));
        logarithms += convert<Real>(bits);
        counts -= convert<Real>(bits > 0);
      }
    });
    const auto mean =
        std::bit_cast<float>(static_cast<uint32_t>(sum_lanes(logarithms) / std::max<Real>(sum_lanes(counts), 1)));
    const Real spare_precision = rows.dtype == DType::BFloat16 ? 0x1p12F : (rows.dtype == DType::Float16 ? 0x1p9F : 1);
    return mean * std::sqrt(static_cast<Real>(std::max(rows.width, 256)) / 2) * spare_precision;
  }

  /// Moves each of `values` that exceeds `threshold` into the list, and leaves zero. False if the list is full.
  [[gnu::noinline, gnu::cold]] bool extract(std::span<Real> values, int first_depth, Real threshold) {
    for (int depth = first_depth; Real& value : values) {
      if (std::abs(value) > threshold) {
        if (count == kMaxCount) return false;
        items[count++] = {depth, std::exchange(value, 0)};
      }
      ++depth;
    }
    return true;
  }

  int32_t count;
  Outlier items[kMaxCount];
};
