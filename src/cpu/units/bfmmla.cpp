// A product on ARM's BFMMLA, which adds [2 rows][2 words] times [2 columns][2 words] to 2 x 2 sums.
// It rounds as two BFDOT do, so sums have the bits that the vector kernels give.
#include <arm_neon.h>

#include "core/memory.h"
#include "cpu/units/prelude.h"

namespace tilewright::cpu::bfmmla {

using Real = float;

// clang-format off
#include "cpu/simd/neon.h"
#include "cpu/simd/vector.h"
#include "cpu/units/update.h"
// clang-format on

namespace {

/// With 3 pairs of rows, the sums take 24 of the 32 registers.
constexpr int kColumnPairs = 8, kMostRowPairs = 3;
constexpr int kVectors = kColumnPairs / 2;

TILEWRIGHT_INLINE Reals multiply_squares(Bits rows, Bits columns, Reals sums) {
  asm(".arch_extension bf16\n\tbfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

/// to[step of two words][pair of columns], from `column` on. What lies outside B is zero.
void pack_panel(const PairProduct& product, int column, Bits* to) {
  const int vectors = std::min(kVectors, product.vectors - column / kLanes);
  for (int k = 0; k < product.depth; k += 2) {
    const uint32_t* from = product.b + k * product.b_stride + column;
    for (int v = 0; v < kVectors; ++v, from += kLanes) {
      const Bits even = v < vectors ? load<Bits>(from) : Bits{};
      const Bits odd = v < vectors && k + 1 < product.depth ? load<Bits>(from + product.b_stride) : Bits{};
      *to++ = __builtin_shufflevector(even, odd, 0, 4, 1, 5);
      *to++ = __builtin_shufflevector(even, odd, 2, 6, 3, 7);
    }
  }
}

/// Two words of a row, and of the row that lies `down` from it. With Alone, that may be the same row.
template <Order AOrder, bool Alone>
TILEWRIGHT_INLINE Bits load_square(const uint32_t* a, ptrdiff_t down, ptrdiff_t along) {
  using Half = Vector<uint32_t, 2>;
  if constexpr (AOrder == Order::RowMajor)
    return __builtin_shufflevector(load<Half>(a), load<Half>(a + down), 0, 1, 2, 3);
  if (Alone && down == 0) return Bits{a[0], a[along], 0, 0};
  return __builtin_shufflevector(load<Half>(a), load<Half>(a + along), 0, 2, 1, 3);
}

template <int Pairs>
TILEWRIGHT_INLINE void add_step(Reals (&sums)[Pairs][kColumnPairs], const Bits (&left)[Pairs], const Bits* right) {
  TILEWRIGHT_UNROLL
  for (int n = 0; n < kColumnPairs; ++n) {
    TILEWRIGHT_UNROLL
    for (int m = 0; m < Pairs; ++m) sums[m][n] = multiply_squares(left[m], right[n], sums[m][n]);
  }
}

/// Only a block of one pair may lack its last row.
template <Order AOrder, int Pairs>
[[gnu::noinline]] void multiply_block(const PairProduct& product, const Bits* panel, int row, int column) {
  const int rows = Pairs > 1 ? 2 * Pairs : std::min(2, product.rows - row);
  const ptrdiff_t row_step = AOrder == Order::RowMajor ? product.a_stride : 1;
  const ptrdiff_t along = AOrder == Order::RowMajor ? 1 : product.a_stride;
  const ptrdiff_t down = rows > 1 ? row_step : 0;
  const uint32_t* a = product.a + row * row_step;
  Reals sums[Pairs][kColumnPairs] = {};
  Bits left[Pairs];
  for (int steps = product.depth / 2; steps > 0; --steps, a += 2 * along, panel += kColumnPairs) {
    TILEWRIGHT_UNROLL
    for (int m = 0; m < Pairs; ++m) left[m] = load_square<AOrder, Pairs == 1>(a + 2 * m * row_step, down, along);
    add_step(sums, left, panel);
  }
  if (product.depth % 2 != 0) {
    TILEWRIGHT_UNROLL
    for (int m = 0; m < Pairs; ++m) left[m] = Bits{a[2 * m * row_step], 0, a[2 * m * row_step + down], 0};
    add_step(sums, left, panel);
  }

  Reals results[2 * Pairs][kVectors];
  TILEWRIGHT_UNROLL
  for (int n = 0; n < Pairs * kVectors; ++n) {
    const int m = n / kVectors, v = n % kVectors;
    results[2 * m][v] = alternate<2, false>(sums[m][2 * v], sums[m][2 * v + 1]);
    results[2 * m + 1][v] = alternate<2, true>(sums[m][2 * v], sums[m][2 * v + 1]);
  }
  for (int v = 0; v < kVectors && column < product.vectors * kLanes; ++v, column += kLanes) {
    update_rows(product, product.c + row * product.c_stride + column, column, &results[0][v], kVectors, rows);
  }
}

template <Order AOrder>
void multiply_in(const PairProduct& product) {
  Arena arena;
  Bits* panel = arena.allocate<Bits>(int64_t{product.depth / 2 + 1} * kColumnPairs);
  for (int column = 0; column < product.vectors * kLanes; column += 2 * kColumnPairs) {
    pack_panel(product, column, panel);
    int row = 0;
    for (; row + 2 * kMostRowPairs <= product.rows; row += 2 * kMostRowPairs) {
      multiply_block<AOrder, kMostRowPairs>(product, panel, row, column);
    }
    for (; row < product.rows; row += 2) multiply_block<AOrder, 1>(product, panel, row, column);
  }
}

void multiply(const PairProduct& product, Order order) {
  order == Order::RowMajor ? multiply_in<Order::RowMajor>(product) : multiply_in<Order::DepthMajor>(product);
}

double spin(int64_t rounds) {
  constexpr int kChains = 24;
  // Volatile values keep the compiler from merging the chains or dropping them.
  volatile float sink = 0;
  Reals sums[kChains];
  for (Reals& sum : sums) sum = splat<Reals>(sink);
  for (int64_t round = 0; round < rounds; ++round) {
    TILEWRIGHT_PRAGMA(GCC unroll 24)
    for (Reals& sum : sums) sum = multiply_squares(Bits{}, Bits{}, sum);
  }
  TILEWRIGHT_PRAGMA(GCC unroll 24)
  for (const Reals& sum : sums) sink = sum[0];
  return 32.0 * kChains * static_cast<double>(rounds);
}

}  // namespace
}  // namespace tilewright::cpu::bfmmla

const tilewright::cpu::MatrixUnit tilewright::cpu::bfmmla_unit = {"BFMMLA", bfmmla::kLanes, bfmmla::multiply,
                                                                  bfmmla::spin};
