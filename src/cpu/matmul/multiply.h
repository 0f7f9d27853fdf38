// The register-blocked matrix product. A is broadcast a word at a time, and B and C lie along the lanes.
#pragma once

using Product = ProductOf<Word, Real>;

template <int Rows, int Vectors, class Combine>
TILEWRIGHT_INLINE void write_sums(const Reals (&sums)[Rows][Vectors], Real* c, ptrdiff_t stride, Combine combine) {
  TILEWRIGHT_UNROLL
  for (int r = 0; r < Rows; ++r, c += stride) {
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) store(c + v * kLanes, combine(sums[r][v], c + v * kLanes, v));
  }
}

/// Eight sums only just hide the multipliers' latency, so every stall is lost for good. With AVX2's sixteen registers,
/// twelve fit as three rows, if A is held and B passes through one register.
constexpr bool kHasThreeRows = kVectorBytes == 32 && kAccumulators == 8;

/// Three rows gain 5% where operands come from far caches, and lose as much in attention, whose operands are near.
enum class Blocking : uint8_t { Short, Tall };

template <int Rows, int Vectors>
TILEWRIGHT_INLINE void add_step(Reals (&sums)[Rows][Vectors], const Word* a, ptrdiff_t row_step, const Word* b) {
  if constexpr (kHasThreeRows && Rows == 3 && Vectors == 4) {
    Words left[Rows];
    TILEWRIGHT_UNROLL
    for (int r = 0; r < Rows; ++r) left[r] = splat<Words>(a[r * row_step]);
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto right = in_register(load<Words>(b + v * kLanes));
      TILEWRIGHT_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = in_register(dot(left[r], right, sums[r][v]));
      asm volatile("");  // Or GCC would start later loads early, and spill.
    }
  } else {
    Words right[Vectors];
    TILEWRIGHT_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load<Words>(b + v * kLanes);
    TILEWRIGHT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto left = splat<Words>(a[r * row_step]);
      TILEWRIGHT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(left, right[v], sums[r][v]);
    }
  }
}

/// Does `groups` blocks of Rows x Vectors, from `row` down.
template <Order AOrder, int Rows, int Vectors>
[[gnu::noinline]] void multiply_blocks(const Product& product, int row, int groups, int column) {
  const ptrdiff_t row_step = AOrder == Order::RowMajor ? product.a_stride : 1;
  const ptrdiff_t depth_step = AOrder == Order::RowMajor ? 1 : product.a_stride;
  const ptrdiff_t b_stride = product.b_stride;
  for (; groups > 0; --groups, row += Rows) {
    const Word* a = product.a + row * row_step;
    const Word* b = product.b + column;
    Reals sums[Rows][Vectors] = {};
    TILEWRIGHT_PRAGMA(GCC unroll 4)
    for (int k = product.depth; k > 0; --k, a += depth_step, b += b_stride) {
      add_step(sums, a, row_step, b);
    }
    Real* c = product.c + row * product.c_stride + column;
    if (product.update == Update::Store) {
      write_sums(sums, c, product.c_stride, [](Reals sum, const Real*, int) { return sum; });
    } else if (product.update == Update::Add) {
      write_sums(sums, c, product.c_stride, [](Reals sum, const Real* old, int) { return load<Reals>(old) + sum; });
    } else {
      write_sums(sums, c, product.c_stride, [factors = product.rescale + column](Reals sum, const Real* old, int v) {
        return multiply_add(load<Reals>(old), load<Reals>(factors + v * kLanes), sum);
      });
    }
  }
}

template <Order AOrder, int Vectors, int Rows = std::min(8, (kAccumulators + Vectors - 1) / Vectors)>
void multiply_rows(const Product& product, int row, int column) {
  const int rest = product.rows - row;
  const int groups = rest / Rows;
  if (groups > 0) multiply_blocks<AOrder, Rows, Vectors>(product, row, groups, column);
  if constexpr (Rows > 1) {
    constexpr auto kFewer = static_cast<int>(std::bit_floor(unsigned{Rows - 1}));
    if (groups * Rows < rest) multiply_rows<AOrder, Vectors, kFewer>(product, row + groups * Rows, column);
  }
}

template <Order AOrder, Blocking Blocks, int Vectors>
void multiply_vectors(const Product& product, int vector) {
  for (; vector + Vectors <= product.vectors; vector += Vectors) {
    int threes = 0;
    if constexpr (kHasThreeRows && Blocks == Blocking::Tall && Vectors == 4) {
      // A last row by itself would be slow, so four rows go as two and two.
      threes = product.rows / 3 - (product.rows > 3 && product.rows % 3 == 1 ? 1 : 0);
      if (threes > 0) multiply_blocks<AOrder, 3, Vectors>(product, 0, threes, vector * kLanes);
    }
    multiply_rows<AOrder, Vectors>(product, 3 * threes, vector * kLanes);
  }
  if constexpr (Vectors > 1) {
    if (vector < product.vectors) multiply_vectors<AOrder, Blocks, Vectors - 1>(product, vector);
  }
}

inline const MatrixUnit* unit_in_use() { return kPack == 2 ? matrix_unit() : nullptr; }

/// For a caller that cuts a product into calls of `rows` rows. A matrix unit needs more to repay each call's set-up.
inline int rows_per_product(int rows) { return unit_in_use() != nullptr ? std::max(rows, 96) : rows; }

template <Order AOrder, Blocking Blocks = Blocking::Tall, class Operands = Product>
void multiply(const Operands& product) {
  if constexpr (kPack == 2) {
    if (const MatrixUnit* unit = unit_in_use()) return unit->multiply(product, AOrder);
  }
  multiply_vectors<AOrder, Blocks, kPanelVectors>(product, 0);
}
