// Grouped products of FP8 rows with FP8 weights. Each consuming group has 128 of a tile's columns.
//
// Tensor cores keep only about 14 bits of an FP8 product's sums, so each step's 128 depths join an fp32 sum, times
// their block scales if there are any.
#pragma once

#include "hopper/matmul_rows.h"

namespace tw {
namespace hopper {

template <class C>
struct Float8Form : InputRows<C, Float8E4M3> {
  using Base = InputRows<C, Float8E4M3>;
  static constexpr bool kAlternates = false;
  static constexpr int kStagingFloats = StagedSums<C::kStripTiles>::kFloats;
  static constexpr int kGroupColumns = C::kColumns / kConsumers;
  /// The columns that are loaded together, and share a scale. A group has two such.
  static constexpr int kPiece = kGroupColumns / 2;
  static constexpr bool kScalesWeights = !kSame<typename C::Scale, void>;
  static constexpr bool kScalesInputs = !kSame<typename C::Input::Scale, void>;

  struct Sums : GroupSums<kGroupColumns> {
    int weight_blocks[2];
    int input_blocks[2][kLaneRows];
  };

  Panels<Float8E4M3, C::kColumns, Base::kDepth> weights;

  TW_DEVICE Float8Form(const typename Base::Arguments& arguments, char*& shared)
      : Base(arguments, shared), weights(decltype(weights)::take(shared, C::kStages)) {}

  TW_DEVICE void copy_tensors(const MatmulTile& tile, int step, uint32_t stage, uint32_t barrier) const {
    this->copy_inputs(tile, step, stage, barrier, weights.kBytes);
    TW_UNROLL
    for (int n = 0; n < 2 * kConsumers; ++n) {
      tma_load(weights[stage].address + n * kPiece * kPanelRowBytes, &this->h.right, barrier, step * Base::kDepth,
               piece_column(tile, n / 2, n % 2), tile.pairs.expert, 0);
    }
  }

  [[nodiscard]] TW_DEVICE Sums begin(const MatmulTile& tile, const Slot* slots, int group) const {
    const ProductArguments& a = this->h.a;
    Sums sums{};
    TW_UNROLL
    for (int n = 0; kScalesWeights && n < 2; ++n)
      sums.weight_blocks[n] =
          shuffle(minimum(piece_column(tile, group, n), a.weights.columns - 1) / a.format.block_rows, 0);
    TW_UNROLL
    for (int n = 0; kScalesInputs && n < 2 * kLaneRows; ++n) {
      const int row = minimum(sums.row(n / kLaneRows) + tile_row(n % kLaneRows), tile.pairs.rows - 1);
      sums.input_blocks[n / kLaneRows][n % kLaneRows] =
          row_number(a.input.order, tile.pairs.first + row, slots[row]) / this->h.input_format.block_rows;
    }
    return sums;
  }

  template <bool Tall>
  TW_DEVICE void multiply(Sums& sums, const MatmulTile& tile, int step, uint32_t stage, int group) const {
    const int depth = step * Base::kDepth;
    TW_UNROLL
    for (int half = 0; half < (Tall ? 2 : 1); ++half) {
      Tile part[kGroupColumns / kTileSize];
      wgmma_begin();
      TW_UNROLL
      for (int k = 0; k < 4; ++k)
        wgmma_e4m3(part, this->inputs[stage].columns(k, half * kGroupRows),
                   weights[stage].columns(k, group * kGroupColumns), k);
      wgmma_commit();
      float of_weights[2];
      float of_inputs[kLaneRows];
      TW_UNROLL
      for (int n = 0; n < 2; ++n) {
        of_weights[n] = scale_at<typename C::Scale>(this->h.a.format.scales, tile.pairs.expert, sums.weight_blocks[n],
                                                    depth >> C::kGroupShift);
        of_inputs[n] = scale_at<typename C::Input::Scale>(this->h.input_format.scales, 0, sums.input_blocks[half][n],
                                                          depth >> C::kInputGroupShift);
      }
      wgmma_wait<0>();
      pin(part);
      TW_UNROLL
      for (int n = 0; n < kGroupColumns / kTileSize * kTileElements; ++n) {
        const int at = n / kTileElements;
        const int e = n % kTileElements;
        float& sum = sums.tiles[half][at].x[e];
        sum = fma(part[at].x[e], of_weights[at * kTileSize / kPiece] * of_inputs[row_slot(e)], sum);
      }
      pin(sums.tiles[half]);
    }
  }

  TW_DEVICE void finish(const Sums& sums, const MatmulTile& tile, const Slot* slots, float* staging, int group) const {
    this->finish_strips(sums, tile, tile.column + group * kGroupColumns / Base::kSumsPerResult, slots, staging);
  }

 private:
  [[nodiscard]] TW_DEVICE int piece_column(const MatmulTile& tile, int group, int piece) const {
    return this->weight_column(tile, (Base::kHalves ? piece * kConsumers + group : group * 2 + piece) * kPiece);
  }

  template <class Scale>
  static TW_DEVICE float scale_at(const Strided& scales, int matrix, int row, int index) {
    if constexpr (kSame<Scale, void>) {
      return 1;
    } else {
      return to_float(element_of<const Scale>(scales, matrix, row, index));
    }
  }
};

}  // namespace hopper

template <class C>
TW_DEVICE void hopper_fp8_product(const MappedArguments<ProductArguments>& arguments) {
  hopper::MatmulPipeline<hopper::Float8Form<C>>(arguments, shared_memory()).run();
}

}  // namespace tw
