// A product on AMX, in blocks of 2 x 2 tiles. Tiles 0 to 3 hold the sums, 4 and 5 take A, and 6 and 7 take B.
//
// Whole tiles are loaded where they lie. Any other is first copied and padded with zeros, so one shape serves all.
#pragma once

constexpr int kSide = 16;

struct TileSource {
  const uint32_t* data;
  ptrdiff_t stride;
};

/// The words of the depth that one instruction sums. It rounds that sum apart, so steps keep their places in the whole.
struct Step {
  int first;  ///< May be negative.
  int begin;
  int end;

  Step(const PairProduct& product, int index)
      : first(index * kSide - product.skipped % kSide),
        begin(std::max(0, -first)),
        end(std::min(kSide, product.depth - first)) {}

  [[nodiscard]] bool is_whole() const { return end - begin == kSide; }
};

/// The tiles of A for a strip of rows.
class Strip {
 public:
  Strip(const PairProduct& product, Order order, int steps)
      : product_(product), order_(order), keeps_(steps <= kKeptSteps) {}

  /// `again` says that the same tile was asked for since the strip began.
  TILEWRIGHT_INLINE TileSource tile(int row, int index, const Step& step, bool again) {
    if (order_ == Order::RowMajor && step.is_whole() && row + kSide <= product_.rows) {
      return {product_.a + row * product_.a_stride + step.first, product_.a_stride};
    }
    Bits(&copy)[kSide] = copies_[index % kKeptSteps][row / kSide % 2];
    if (!again || !keeps_) copy_tile(row, step, copy);
    return {reinterpret_cast<const uint32_t*>(copy), kSide};
  }

 private:
  static constexpr int kKeptSteps = 8;

  [[gnu::noinline]] void copy_tile(int row, const Step& step, Bits (&to)[kSide]) const {
    const int rows = std::min(kSide, product_.rows - row);
    const ptrdiff_t stride = product_.a_stride;
    if (order_ == Order::RowMajor) {
      const uint32_t* from = product_.a + row * stride + (step.first + step.begin);
      for (int r = 0; r < kSide; ++r) to[r] = r < rows ? load_lanes(from + r * stride, step.begin, step.end) : Bits{};
      return;
    }
    Bits square[kSide];
    TILEWRIGHT_UNROLL
    for (int k = 0; k < kSide; ++k) {
      square[k] =
          k >= step.begin && k < step.end ? load_lanes(product_.a + (step.first + k) * stride + row, 0, rows) : Bits{};
    }
    transpose(square);
    TILEWRIGHT_UNROLL
    for (int r = 0; r < kSide; ++r) to[r] = square[r];
  }

  const PairProduct& product_;
  Order order_;
  bool keeps_;
  alignas(64) Bits copies_[kKeptSteps][2][kSide];
};

template <int Tile>
TILEWRIGHT_INLINE void load_right(const PairProduct& product, int column, const Step& step) {
  if (step.is_whole()) return load_tile<Tile>(product.b + step.first * product.b_stride + column, product.b_stride);
  alignas(64) Bits copy[kSide] = {};
  for (int k = step.begin; k < step.end; ++k)
    copy[k] = load<Bits>(product.b + (step.first + k) * product.b_stride + column);
  load_tile<Tile>(reinterpret_cast<const uint32_t*>(copy), kSide);
}

template <int Tile>
TILEWRIGHT_INLINE void write_tile(const PairProduct& product, int row, int column) {
  const int rows = std::min(kSide, product.rows - row);
  const ptrdiff_t stride = product.c_stride;
  float* c = product.c + row * stride + column;
  if (product.update == Update::Store && rows == kSide) return store_tile<Tile>(c, stride);
  alignas(64) Reals sums[kSide];
  store_tile<Tile>(reinterpret_cast<float*>(sums), kSide);
  update_rows(product, c, column, sums, 1, rows);
}

TILEWRIGHT_INLINE void multiply_block(const PairProduct& product, Strip& strip, int steps, int row, int column) {
  const bool tall = row + kSide < product.rows;
  const bool wide = column + kSide < product.vectors * kSide;
  zero_tile<0>();
  zero_tile<1>();
  zero_tile<2>();
  zero_tile<3>();
  for (int index = 0; index < steps; ++index) {
    const Step step(product, index);
    const TileSource upper = strip.tile(row, index, step, column > 0);
    load_tile<4>(upper.data, upper.stride);
    load_right<6>(product, column, step);
    multiply_tiles<0, 4, 6>();
    if (wide) {
      load_right<7>(product, column + kSide, step);
      multiply_tiles<1, 4, 7>();
    }
    if (!tall) continue;
    const TileSource lower = strip.tile(row + kSide, index, step, column > 0);
    load_tile<5>(lower.data, lower.stride);
    multiply_tiles<2, 5, 6>();
    if (wide) multiply_tiles<3, 5, 7>();
  }
  write_tile<0>(product, row, column);
  if (wide) write_tile<1>(product, row, column + kSide);
  if (tall) write_tile<2>(product, row + kSide, column);
  if (tall && wide) write_tile<3>(product, row + kSide, column + kSide);
}

inline void multiply(const PairProduct& original, Order order) {
  // Tile instructions may touch any memory, as far as the compiler knows, but not a copy whose address stays here.
  const PairProduct product = original;
  const ConfiguredTiles tiles;
  const int steps = product.depth == 0 ? 0 : (product.skipped % kSide + product.depth + kSide - 1) / kSide;
  Strip strip(original, order, steps);
  for (int row = 0; row < product.rows; row += 2 * kSide) {
    for (int column = 0; column < product.vectors * kSide; column += 2 * kSide)
      multiply_block(product, strip, steps, row, column);
  }
}

inline double spin(int64_t rounds) {
  // A product of tiles takes as long as a round of the vector loop's 16 chains.
  const ConfiguredTiles tiles;
  const int64_t blocks = rounds / 4 + 1;
  for (int64_t block = 0; block < blocks; ++block) {
    multiply_tiles<0, 4, 6>();
    multiply_tiles<1, 4, 7>();
    multiply_tiles<2, 5, 6>();
    multiply_tiles<3, 5, 7>();
  }
  return 4.0 * 4 * kSide * kSide * kSide * static_cast<double>(blocks);
}
