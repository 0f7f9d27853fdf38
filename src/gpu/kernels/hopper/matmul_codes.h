// Grouped products of 16-bit rows with quantised weights, which are decoded in registers.
//
// Only wgmma's left operand can come from registers, so the weights are on the left and the sums are transposed: each
// wave has 32 columns of the tile, for all its rows.
#pragma once

#include "hopper/matmul_rows.h"

namespace tw {
namespace hopper {

template <class C>
struct CodeForm : InputRows<C, typename C::Element> {
  using T = typename C::Element;
  using Base = InputRows<C, T>;
  using Decode = Decoder<C>;
  static constexpr bool kAlternates = false;
  static constexpr int kStagingFloats = StagedSums<2>::kFloats;
  static constexpr int kSteps = Base::kDepth / kTileSize;
  static constexpr int kRowBytes = Base::kDepth / kCodesPerByte<typename C::Code>;
  static constexpr int kBytes = C::kColumns * kRowBytes;
  /// The depths of a step that share scales.
  static constexpr int kSpan = (1 << C::kGroupShift) < Base::kDepth ? 1 << C::kGroupShift : Base::kDepth;
  static constexpr int kGroups = Base::kDepth / kSpan;
  /// A lane decodes two columns in each of its wave's two tiles.
  static constexpr int kOwnColumns = 2 * kLaneRows;
  using Scale = Either<Decode::kScaled, typename C::Scale, float>;

  struct Sums {
    Tile tiles[2][kMatmulRows / kTileSize];
    int scale_rows[kOwnColumns];
    Scale next[kOwnColumns][kGroups][C::kHasOffsets ? 2 : 1];
  };

  char* codes;

  TW_DEVICE CodeForm(const typename Base::Arguments& arguments, char*& shared)
      : Base(arguments, shared), codes(shared) {
    shared += C::kStages * kBytes;
  }

  TW_DEVICE void copy_tensors(const MatmulTile& tile, int step, uint32_t stage, uint32_t barrier) const {
    this->copy_inputs(tile, step, stage, barrier, kBytes);
    TW_UNROLL
    for (int first = 0; first < C::kColumns; first += C::kColumns / 2) {
      tma_load(shared_address(codes) + stage * kBytes + first * kRowBytes, &this->h.right, barrier, step * kRowBytes,
               this->weight_column(tile, first), tile.pairs.expert, 0);
    }
  }

  [[nodiscard]] TW_DEVICE Sums begin(const MatmulTile& tile, const Slot* /*slots*/, int /*group*/) const {
    Sums sums{};
    if constexpr (Decode::kScaled) {
      const ProductArguments& a = this->h.a;
      TW_UNROLL
      for (int own = 0; own < kOwnColumns; ++own)
        sums.scale_rows[own] =
            minimum(this->weight_column(tile, within(own)), a.weights.columns - 1) / a.format.block_rows;
      fetch_scales(sums, tile, 0);
    }
    return sums;
  }

  template <bool Tall>
  TW_DEVICE void multiply(Sums& sums, const MatmulTile& tile, int step, uint32_t stage, int /*group*/) const {
    PackedTile weights[2][kSteps];
    TW_UNROLL
    for (int own = 0; own < kOwnColumns; ++own) {
      const auto row = *reinterpret_cast<const Words<kRowBytes / 4>*>(codes + stage * kBytes + within(own) * kRowBytes);
      TW_UNROLL
      for (int n = 0; n < 2 * kSteps; ++n) {
        const auto& scales = sums.next[own][n * 8 / kSpan];
        const auto factor = Decode::factor(to_float(scales[0]), to_float(scales[C::kHasOffsets ? 1 : 0]));
        weights[own / kLaneRows][n / 2].x[n % 2 * 2 + own % kLaneRows] = Decode::pair(own_pair(row, n), factor);
      }
    }
    const int next = (step + 1) * Base::kDepth;
    if (Decode::kScaled && next % (1 << C::kGroupShift) < Base::kDepth) fetch_scales(sums, tile, next);
    pin(weights[0]);
    pin(weights[1]);
    wgmma_begin();
    TW_UNROLL
    for (int n = 0; n < 2 * kSteps; ++n)
      wgmma<T, Tall ? 128 : 64, false>(sums.tiles[n % 2], weights[n % 2][n / 2], this->inputs[stage].columns(n / 2));
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums.tiles[0]);
    pin(sums.tiles[1]);
  }

  TW_DEVICE void finish(const Sums& sums, const MatmulTile& tile, const Slot* slots, float* staging,
                        int /*group*/) const {
    const int column = tile.column + first_wave_row() * 2 / Base::kSumsPerResult;
    TW_UNROLL
    for (int n = 0; n < kMatmulRows / kTileSize; ++n) {
      if (n * kTileSize >= tile.pairs.rows) continue;
      const Tile transposed[2] = {sums.tiles[0][n], sums.tiles[1][n]};
      const StagedSums<2> staged(transposed, staging);
      Tile strip[2] = {load_tile<true>(staging, staged.kStride), load_tile<true>(staging + kTileSize, staged.kStride)};
      this->finish_scaled(tile, n * kTileSize, column, slots, strip, staging);
    }
  }

 private:
  /// Which of the tile's columns is one of this lane's.
  static TW_DEVICE int within(int own) {
    const int half = own / kLaneRows;
    return tile_row(own % kLaneRows) +
           (Base::kHalves ? half * (C::kColumns / 2) + first_wave_row() : first_wave_row() * 2 + half * kTileSize);
  }

  /// Of each eight depths, a lane has two.
  static TW_DEVICE uint32_t own_pair(const Words<kRowBytes / 4>& row, int eighth) {
    if constexpr (kCodesPerByte<typename C::Code> == 2) {
      return byte_of(row.x[eighth], row_part());
    } else {
      return (row_part() < 2 ? row.x[2 * eighth] : row.x[2 * eighth + 1]) >> row_part() % 2 * 16 & 0xFFFF;
    }
  }

  /// They stay as they are stored until the next step, so that nothing waits for them. Groups past the last repeat it.
  TW_DEVICE void fetch_scales(Sums& sums, const MatmulTile& tile, int depth) const {
    const ProductArguments& a = this->h.a;
    TW_UNROLL
    for (int n = 0; n < kOwnColumns * kGroups; ++n) {
      const int group = minimum(depth + n % kGroups * kSpan, a.weights.depth - 1) >> C::kGroupShift;
      auto& to = sums.next[n / kGroups][n % kGroups];
      to[0] = element_of<const Scale>(a.format.scales, tile.pairs.expert, sums.scale_rows[n / kGroups], group);
      if constexpr (C::kHasOffsets)
        to[1] = element_of<const Scale>(a.format.offsets, tile.pairs.expert, sums.scale_rows[n / kGroups], group);
    }
  }
};

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_decoding_product(const MappedArguments<ProductArguments>& arguments) {
  hopper::MatmulPipeline<hopper::CodeForm<C>>(arguments, shared_memory()).run();
}

}  // namespace tw
