// Walks the tiles of keys that a block of rows can see, and says which pairs in them are visible.
#pragma once

#include <optional>

#include "cpu/attention/classifier.h"

namespace tilewright::cpu {

/// Keys of one tile, counted from the tile's first.
struct KeyRange {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(int key) const { return key >= begin && key < end; }
  [[nodiscard]] KeyRange within(KeyRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

struct Tile {
  int64_t first;  ///< A multiple of the tile size, so a row's result does not depend on the rows around it.
  KeyRange keys;  ///< No row sees any other. Begins on a chunk.
  uint64_t gaps;  ///< A bit for each chunk among those keys that no row sees either.
};

struct Cover {
  KeyRange keys;    ///< No row of the panel sees any other. Begins on an even key.
  KeyRange masked;  ///< Those of them for which `mask()` must be applied.
};

class Visibility {
 public:
  /// `tile_keys` is a multiple of kChunkKeys that divides kSpanKeys.
  Visibility(const AttentionPlan& plan, int block_rows, int tile_keys, Arena& arena);

  /// `first_key` is a multiple of the tile size.
  void begin_block(const RowBlock& block, int64_t first_key, int64_t end_key);
  std::optional<Tile> next_tile();
  /// The same, but a tile with gaps comes as several without. Where it is cut depends on all the block's rows.
  std::optional<Tile> next_run();

  /// Of the current tile. Fills `mask()` as [key][lane].
  Cover cover(int panel);
  /// The same for a block of few rows. Fills `mask()` as [key] and returns true, unless the row sees all the tile's
  /// keys.
  bool mask_row(int row);
  [[nodiscard]] const int32_t* mask() const { return mask_; }

 private:
  /// The current tile's part of a span's bits.
  [[nodiscard]] uint64_t tile_bits(uint64_t span_bits) const;
  [[nodiscard]] KeyRange keys_of(uint64_t chunk_bits) const;
  void evaluate_columns();

  int lanes_;
  int tile_keys_;
  std::optional<PairFunction> function_;
  std::optional<Classifier> classifier_;
  Verdicts* panels_;
  int32_t* mask_;

  int panel_count_ = 0;
  bool classified_ = false;
  int64_t next_key_ = 0;
  int64_t end_key_ = 0;
  int64_t span_ = -1;
  uint64_t span_may_be_visible_ = 0;
  Tile tile_{};
  int tile_size_ = 0;
  uint64_t later_chunks_ = 0;
  bool columns_ready_ = false;
};

}  // namespace tilewright::cpu
