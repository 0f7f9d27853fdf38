// Which part of the problem a block takes.
#pragma once

#include "attention/tile_set.h"

namespace tw {

/// Where some consecutive rows of one head start.
struct Place {
  int batch, head, row;
  int count;       ///< From there to the end of the sequence.
  int64_t number;  ///< Of the first, among all the tensor's rows.

  static TW_DEVICE Place of_queries(const Arguments& a, const Sequence& s, int head, int first) {
    const int row = s.query_begin + first;
    return {s.query_batch, head, row, s.query_length - first, row_number(a, s.query_batch, head, row)};
  }
  static TW_DEVICE Place of_keys(const Arguments& a, const Sequence& s, int head, int first) {
    const int row = s.key_begin + first;
    return {s.key_batch, head, row, s.key_length - first,
            (int64_t{s.key_batch} * a.key_heads + head) * a.key_positions + row};
  }
};

TW_DEVICE bool shares_keys(const Arguments& a) { return a.key_batches == 1 && !given(a.key_offsets); }

/// Sequences that share keys share this flag too.
TW_DEVICE int32_t& irregular(const Arguments& a, int sequence, int key_head) {
  return a.irregular[(shares_keys(a) ? 0 : int64_t{sequence} * a.key_heads) + key_head];
}

/// For a portable kernel: whether a Hopper kernel has taken this head.
template <class C>
TW_DEVICE bool is_taken(const Arguments& a, int sequence, int key_head) {
  return sizeof(typename C::Element) == 4 && a.irregular != nullptr && irregular(a, sequence, key_head) == 0;
}

/// Tiles are taken one key head after another, so that its rows stay in cache, and the longest of each first. The last
/// few heads are taken side by side instead, so that no long tile starts just before the end.
TW_DEVICE int tail_order(const Arguments& a, int number, int tiles_per_head) {
  const int late = number - a.tail_start;
  return late < 0 ? number : a.tail_start + late % a.tail_heads * tiles_per_head + late / a.tail_heads;
}

/// A block of queries. Heads that share keys run side by side, and the last positions, which under a causal mask have
/// the most keys, come first.
template <class C>
struct QueryWork {
  static constexpr int kHeads = C::kBlockHeads;
  int key_head;
  int row_tile;
  Sequence sequence;
  RowBlock<kHeads> block;

  static TW_DEVICE QueryWork numbered(const Arguments& a, int number) {
    const int group = a.query_heads / a.key_heads;
    const int head_in_group = take_digit(number, group / kHeads) * kHeads;
    number = tail_order(a, number, a.rows.slots_per_sequence);
    const Slot slot(a.rows, a.query_offsets, a.sequences, a.rows.slots - 1 - take_digit(number, a.rows.slots));
    const Sequence sequence(a, slot.sequence);
    return {number, slot.tile, sequence, {sequence, number * group + head_in_group, slot.tile, C::kBlockRows}};
  }

  [[nodiscard]] TW_DEVICE Place place(const Arguments& a) const {
    return Place::of_queries(a, sequence, block.first_head, block.first_row);
  }
  [[nodiscard]] TW_DEVICE int key_tiles() const { return ceil_div(sequence.key_length, C::kStreamRows); }

  [[nodiscard]] TW_DEVICE Verdict verdict_on(const Arguments& a, int key_tile) const {
    return judge<typename C::Mask, kHeads>(a, sequence, block.first_head, row_tile, key_tile);
  }
};

/// A block of keys, and the sequences that read it: one, or all if they share keys.
template <class C>
struct KeyWork {
  int key_head;
  int key_tile;
  int first_sequence;
  int end_sequence;

  TW_DEVICE KeyWork(const Arguments& a, int number) {
    const bool shared = shares_keys(a);
    number = tail_order(a, number, a.columns.slots_per_sequence);
    const Slot slot(a.columns, a.key_offsets, a.sequences,
                    take_digit(number, shared ? a.columns.slots_per_sequence : a.columns.slots));
    key_head = number;
    key_tile = slot.tile;
    first_sequence = slot.sequence;
    end_sequence = shared ? a.sequences : first_sequence + 1;
  }

  [[nodiscard]] TW_DEVICE int first_key() const { return key_tile * C::kBlockRows; }

  /// The sequence with the most keys. Sequences that share keys start at the same one.
  [[nodiscard]] TW_DEVICE Sequence longest(const Arguments& a) const {
    int index = first_sequence;
    for (int other = index + 1; given(a.key_lengths) && other < end_sequence; ++other) {
      const int64_t length = entry(a.key_lengths, other);
      const int64_t most = entry(a.key_lengths, index);
      if (length <= a.key_slots && (length > most || most > a.key_slots)) index = other;
    }
    return {a, index};
  }

  /// Its count is not positive if the block lies outside its sequence.
  [[nodiscard]] TW_DEVICE Place place(const Arguments& a) const {
    Place result = Place::of_keys(a, longest(a), key_head, first_key());
    if (key_tile < 0) result.count = 0;
    return result;
  }

  /// Each step is one head's tile of a sequence's queries.
  [[nodiscard]] TW_DEVICE int steps(const Arguments& a, const Sequence& sequence) const {
    return first_key() < sequence.key_length ? row_tiles(sequence) * (a.query_heads / a.key_heads) : 0;
  }

  struct Step {
    int head;
    int tile;
  };

  /// The last queries come first, so that blocks which run together read the same ones, even under a causal mask.
  [[nodiscard]] TW_DEVICE Step step(const Arguments& a, const Sequence& sequence, int number) const {
    const int group = a.query_heads / a.key_heads;
    return {key_head * group + number % group, row_tiles(sequence) - 1 - number / group};
  }

  [[nodiscard]] TW_DEVICE Verdict verdict_on(const Arguments& a, const Sequence& sequence, int number) const {
    const Step at = step(a, sequence, number);
    return judge<typename C::Mask, 1>(a, sequence, at.head, at.tile, key_tile);
  }

 private:
  static TW_DEVICE int row_tiles(const Sequence& sequence) { return ceil_div(sequence.query_length, C::kStreamRows); }
};

}  // namespace tw
