// From codes back to floats, a row at a time.
#pragma once

namespace quant {

/// The values of both codes in each byte.
using BytePairs = std::array<std::array<float, 2>, 256>;

inline const BytePairs& pairs_of(Packing packing) {
  static constexpr auto kTables = [] {
    std::array<BytePairs, 3> tables{};
    for (size_t n = 0; n < tables.size(); ++n) {
      const auto& values = values_of(static_cast<Packing>(n + 1));
      for (size_t byte = 0; byte < 256; ++byte) tables[n][byte] = {values[byte % 16], values[byte / 16]};
    }
    return tables;
  }();
  return kTables[static_cast<size_t>(packing) - 1];
}

inline void read_codes(const Weights& codes, const char* from, int width, float* to) {
  if (codes.is_packed()) {
    const BytePairs& pairs = pairs_of(codes.quantization.packing);
    TILEWRIGHT_PRAGMA(GCC unroll 8)
    for (int n = 0; n < width / 2; ++n) store(to + 2 * n, pairs[static_cast<uint8_t>(from[n])]);
  } else if (!is_float8(codes.values.dtype)) {
    const int mask = codes.values.dtype == DType::Int8 ? -1 : 0xFF;
    int n = 0;
    for (; n + kLanes <= width; n += kLanes) {
      const auto wide = widen(reinterpret<Halves>(widen(load<Vector<int8_t, kLanes>>(from + n))));
      store(to + n, convert<float>(reinterpret<Masks>(wide << 16) >> 16 & mask));
    }
    for (; n < width; ++n) to[n] = static_cast<float>(static_cast<int8_t>(from[n]) & mask);
  } else {
    visit_floating(codes.values.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) == 1) read_floats(reinterpret_cast<const T*>(from), 1, width, to);
    });
  }
}

template <class R>
void dequantize(const Weights& codes, const TensorView& out, int64_t first, int64_t end) {
  const Quantization& format = codes.quantization;
  const auto width = static_cast<int>(codes.depth());
  const auto group = static_cast<int>(std::min<int64_t>(codes.group(), width));
  const int64_t groups = ceil_div(width, group);
  Arena arena;
  float* values = allocate_row(arena, width);
  float* scales = allocate_row(arena, groups);
  float* offsets = allocate_row(arena, groups);
  // Adding this zero keeps the sign of a product that is zero.
  std::fill_n(offsets, groups, -0.0F);
  for (int64_t n = first; n < end; ++n) {
    const int64_t matrix = n / codes.columns();
    const int64_t row = n % codes.columns();
    read_codes(codes, codes.values.address(matrix, row), width, values);
    if (format.scales) {
      read_scales(format.scales, matrix, row / format.block_rows, scales);
      if (format.offsets) read_scales(format.offsets, matrix, row / format.block_rows, offsets);
      change_groups(values, width, group, scales, offsets,
                    [](Floats x, Floats scale, Floats offset) { return multiply_add(x, scale, offset); });
    }
    const float factor =
        format.row_scales ? *reinterpret_cast<const float*>(format.row_scales.address(matrix, row)) : 1;
    visit_result(out.dtype, [&]<class T>(T) {
      T* to = reinterpret_cast<T*>(out.address(matrix, row));
      for (int c = 0; c < width; c += kLanes)
        store_reals(to + c, convert<Real>(load<Floats>(values + c) * factor), width - c);
    });
  }
}

}  // namespace quant
