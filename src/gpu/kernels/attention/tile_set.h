// Finds the tiles in which a mask may show a pair, and those in which it shows all, from the mask's bounds.
#pragma once

#include "attention/sequence.h"

namespace tw {

/// A mask that is only arithmetic on indices is bounded from the indices' ranges. For any other, a kernel that runs
/// first stores the least and greatest value of each row term and column term in each tile.
template <class Mask>
struct Summaries {
  static TW_DEVICE Word* of_rows(const Arguments& a, int head, int slot) {
    const int64_t group = Mask::kRowsUseHead ? head / a.rows.rows_per_position : 0;
    return a.row_summaries + (group * a.rows.slots + minimum(slot, a.rows.slots - 1)) * (2 * Mask::kRowTerms);
  }
  static TW_DEVICE Word* of_columns(const Arguments& a, int head, int slot) {
    const int64_t group = Mask::kColumnsUseHead ? head : 0;
    return a.column_summaries +
           (group * a.columns.slots + minimum(slot, a.columns.slots - 1)) * (2 * Mask::kColumnTerms);
  }
};

struct Verdict {
  bool may_be_visible;
  bool all_visible;  ///< Never for a tile that reaches past the last key.
};

template <class Mask, int Heads>
TW_DEVICE Verdict judge(const Arguments& a, const Sequence& sequence, int head, int row_tile, int column_tile) {
  const int first_key = column_tile * a.columns.tile;
  const bool whole = first_key + a.columns.tile <= sequence.key_length;
  if constexpr (!Mask::kPresent) {
    return {true, whole};
  } else {
    Inputs in = sequence.inputs(0);
    in.head = head;
    Word verdict[2];
    if constexpr (Mask::kSummarised) {
      const int row_slot = first_slot(a.rows, a.query_offsets, a.sequences, sequence.index) + row_tile;
      const int column_slot = first_slot(a.columns, a.key_offsets, a.sequences, sequence.index) + column_tile;
      Mask::bounds(in, a.mask_words, Summaries<Mask>::of_rows(a, head, row_slot),
                   Summaries<Mask>::of_columns(a, head, column_slot), verdict);
    } else {
      const RowBlock<Heads> block(sequence, head, row_tile, a.rows.tile);
      const Word rows[] = {block.position(0), block.position(block.rows), head, head + Heads - 1};
      const Word columns[] = {first_key, minimum(first_key + a.columns.tile, sequence.key_length) - 1};
      Mask::bounds(in, a.mask_words, rows, columns, verdict);
    }
    return {verdict[0] != 0, verdict[1] != 0 && whole};
  }
}

/// The verdicts on a range of tiles, in shared memory: two words for each kWaveSize verdicts.
/// With a positive Most, neighbouring tiles share a verdict, so that there are no more than that.
template <int Most = 0>
class TileSet {
 public:
  TW_DEVICE TileSet(void* shared, int begin, int end)
      : words_(static_cast<uint64_t*>(shared)), begin_(begin), end_(end), shift_(0) {
    while (Most > 0 && end - begin > Most << shift_) ++shift_;
  }

  /// Each of `waves` waves calls this; they must synchronise before the set is read. They may skip its `first` tiles.
  template <class Judge>
  TW_DEVICE void fill(int wave, int waves, Judge verdict_on, int first = 0) const {
    TW_NO_UNROLL
    for (int group = (first >> shift_) / kWaveSize + wave; tile_of(group * kWaveSize) < end_; group += waves) {
      const int tile = tile_of(group * kWaveSize) + (lane_index() << shift_);
      Verdict verdict = verdict_on(minimum(tile, end_ - 1));
      TW_NO_UNROLL
      for (int later = 1; Most > 0 && later < 1 << shift_; ++later) {
        const Verdict other = verdict_on(minimum(tile + later, end_ - 1));
        verdict = {verdict.may_be_visible || other.may_be_visible, verdict.all_visible && other.all_visible};
      }
      const uint64_t visible = ballot(tile < end_ && verdict.may_be_visible);
      const uint64_t all = ballot(verdict.all_visible);
      if (lane_index() == 0) {
        words_[2 * group] = visible;
        words_[2 * group + 1] = all;
      }
    }
  }

  /// The first tile from this one on that may hold a visible pair, or -1. The whole wave calls this.
  [[nodiscard]] TW_DEVICE int next(int tile) const {
    if (Most > 0 && tile >= end_) return -1;
    TW_NO_UNROLL
    for (uint32_t n = number_of(tile); static_cast<int>(n << shift_) < end_ - begin_;
         n = (n / kWaveSize + 1) * kWaveSize) {
      const uint64_t rest = words_[n / kWaveSize * 2] >> n % kWaveSize;
      // What the compiler knows to be the same in every lane takes no register of theirs.
      const auto skipped = static_cast<int>(native::first_lane(count_trailing_zeros(rest)));
      const int found = tile_of(static_cast<int>(n)) + (skipped << shift_);
      if (skipped < kWaveSize) return Most > 0 ? maximum(found, tile) : found;
    }
    return -1;
  }

  [[nodiscard]] TW_DEVICE bool is_partial(int tile) const {
    const uint32_t n = number_of(tile);
    return (words_[n / kWaveSize * 2 + 1] >> n % kWaveSize & 1) == 0;
  }

 private:
  [[nodiscard]] TW_DEVICE int tile_of(int number) const { return begin_ + (number << shift_); }
  [[nodiscard]] TW_DEVICE uint32_t number_of(int tile) const { return (tile - begin_) >> shift_; }

  uint64_t* words_;
  int begin_;
  int end_;
  int shift_;
};

}  // namespace tw
