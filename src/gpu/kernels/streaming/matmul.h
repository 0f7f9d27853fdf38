// Products of up to 16 rows with quantised weights, on NVIDIA's mma.sync. Weights are the instruction's 16 rows and
// tokens its 8 columns. A block's waves (a.split.parts of them) take steps along the depth in turn, and meet only to
// add up their sums.
#pragma once

#include "matmul/row_scales.h"
#include "portable/matmul_weights.h"
#include "streaming/stream.h"

namespace tw {

template <class C>
TW_DEVICE void quantized_product(const ProductArguments& a) {
  constexpr int kSumsPerResult = kPairsColumns<C> ? 2 : 1;
  constexpr int kStrips = C::kColumns / C::kWaveColumns, kStripTiles = C::kWaveColumns / kTileSize;
  constexpr int kStride = CodeStream<C>::kStride, kPartFloats = CodeStream<C>::kRingBytes / sizeof(float);
  auto* slots = reinterpret_cast<Slot*>(shared_memory());
  auto* staging = reinterpret_cast<float*>(slots + C::kRows);
  float* parts = staging + kStrips * StagedSums<kStripTiles>::kFloats;
  const uint32_t down = static_cast<uint32_t>(block_index()) / a.grid.across;
  const RowTile tile = open_row_tile<C>(a.groups, down, slots, reinterpret_cast<int32_t*>(staging));
  if (tile.rows <= 0) return;

  const int first_column = (block_index() - down * a.grid.across) * (C::kColumns / kSumsPerResult);
  const auto column_of = [&](int run) {
    const WeightColumn column = weight_column<C>(a, first_column, 8 * run + tile_row(0));
    return column.available > 0 ? column.index : 0;
  };
  const Strided& row_scales = a.format.row_scales;
  const int wave = wave_index();
  if (row_scales.data != nullptr && wave < C::kColumns / 32)
    prefetch(&element_of<const float>(row_scales, tile.expert, column_of(4 * wave + row_part()), 0));
  CodeStream<C> stream(a, tile, slots, parts + wave * kPartFloats, column_of);
  stream.add_steps(wave, a.split.parts);
  stream.put();
  sync_block();
  if (wave >= kStrips) return;

  Tile sums[kStripTiles] = {};
  for (int part = 0; part < a.split.parts; ++part) {
    const float* from = parts + part * kPartFloats + wave * C::kWaveColumns;
    TW_UNROLL
    for (int n = 0; n < kStripTiles * kTileElements; ++n) {
      const int across = n / kTileElements, e = n % kTileElements;
      if (row_slot(e) * kSlotRows >= C::kRows) continue;
      sums[across].x[e] += from[tile_row(row_slot(e)) * kStride + across * kTileSize + tile_column(e)];
    }
  }
  const Strip strip{tile.expert, tile.first, tile.rows, slots, first_column + wave * C::kWaveColumns / kSumsPerResult};
  if (row_scales.data != nullptr || a.input_scales.data != nullptr) scale_strip<C>(a, strip, sums);
  finish_strip<C>(a, strip, sums, staging + wave * StagedSums<kStripTiles>::kFloats);
}

}  // namespace tw
