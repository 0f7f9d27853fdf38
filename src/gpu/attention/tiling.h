// Tile sizes, by a rule: the largest that the card's registers and shared memory hold.
#pragma once

#include <cstdint>

#include "gpu/runtime/device.h"

namespace tilewright::gpu {

enum class Pass : uint8_t { Forward, QueryGradient, KeyGradients };

/// A block owns `block_rows` queries, or keys in Pass::KeyGradients, and streams the others past them.
struct Tiling {
  int head_size;  ///< Padded.
  int value_size;
  int threads;
  int wave_tiles;  ///< Tiles of 16 rows per wave.
  int block_rows;
  int stream_rows;
  int slices;  ///< A wide result is summed by several blocks, a slice of its columns each.
  int slice_width;
  int piece_width;    ///< Wider heads pass through shared memory in pieces.
  int most_verdicts;  ///< Of a TileSet, or 0 if each tile has its own.
  int block_heads;    ///< How many query heads a block mixes.
  int shared_bytes;
  int stages;    ///< Of a decoding wave
  bool decodes;  ///< The waves share 16 rows, and divide each streamed tile among them.
};

struct TilingRequest {
  Pass pass;
  int head_size;
  int value_size;
  int element_bytes;
  int stored_bytes;         ///< Of a key's element.
  int64_t typical_queries;  ///< Per sequence.
  int64_t group;
  int64_t key_slots;
  bool heavy_pairs;  ///< A score change or dropout takes registers of its own.
  bool batch_invariant;
};

Tiling portable_tiling(const Properties& gpu, const TilingRequest& request);

}  // namespace tilewright::gpu
