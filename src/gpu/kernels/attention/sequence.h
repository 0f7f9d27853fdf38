// Where a sequence's queries and keys lie. Offsets, lengths and page ids come from device memory, so each is checked
// before use: a bad one is reported to the host, and the rows that depend on it become NaN.
#pragma once

#include "expression.h"
#include "tensor_map.h"
// After the dialect, which names the integer types.
#include "attention/arguments.h"

namespace tw {

using Arguments = AttentionArguments;

/// A call without offsets or lengths defines TW_WHOLE_SEQUENCES, which makes its kernels quicker to compile and to
/// start.
#ifdef TW_WHOLE_SEQUENCES
TW_DEVICE bool given(const IndexTensor& /*bounds*/) { return false; }
#else
TW_DEVICE bool given(const IndexTensor& bounds) { return bounds.data != nullptr; }
#endif

TW_DEVICE int64_t entry(const IndexTensor& list, int64_t index, int64_t column = 0) {
  const int64_t at = index * list.step + column * list.column_step;
  return list.wide != 0 ? static_cast<const int64_t*>(list.data)[at] : static_cast<const int32_t*>(list.data)[at];
}

TW_DEVICE char* row_at(const RowTensor& tensor, int batch, int head, int position) {
  return tensor.data + batch * tensor.batch_step + head * tensor.head_step + position * tensor.position_step;
}

/// The number of a row among all the queries.
TW_DEVICE int64_t row_number(const Arguments& a, int batch, int head, int position) {
  return (int64_t{batch} * a.query_heads + head) * a.query_positions + position;
}

struct Sequence {
  int index;
  int query_batch, query_begin, query_length;
  int key_batch, key_begin, key_length;
  bool bad;

  TW_DEVICE Sequence(const Arguments& a, int b)
      : index(b),
        query_batch(b),
        query_begin(0),
        query_length(a.query_positions),
        key_batch(0),
        key_begin(0),
        bad(false) {
    if (given(a.query_offsets)) {
      const int64_t begin = entry(a.query_offsets, b);
      const int64_t end = entry(a.query_offsets, b + 1);
      const bool good = check(a, kBadOffsets, begin >= 0 && begin <= end && end <= a.query_positions);
      query_batch = 0;
      query_begin = good ? begin : 0;
      query_length = good ? end - begin : 0;
    }
    int64_t slots = a.key_slots;
    if (given(a.key_offsets)) {
      const int64_t begin = entry(a.key_offsets, b);
      const int64_t end = entry(a.key_offsets, b + 1);
      // With pages, the offsets give only the lengths.
      const int64_t first = a.page_table.data != nullptr ? 0 : begin;
      const bool good = check(a, kBadOffsets, begin >= 0 && begin <= end && end - begin <= slots - first);
      key_begin = good ? first : 0;
      slots = good ? end - begin : 0;
    } else if (a.key_batches > 1) {
      key_batch = b;
    }
    const int64_t end = given(a.key_lengths) ? entry(a.key_lengths, b) : slots;
    const int64_t start = given(a.key_starts) ? entry(a.key_starts, b) : 0;
    const bool good = !(given(a.key_lengths) || given(a.key_starts)) ||
                      check(a, kBadLengths, start >= 0 && start <= end && end <= slots);
    key_begin += good ? start : 0;
    key_length = good ? end - start : 0;
  }

  /// In a tensor laid out like the queries.
  [[nodiscard]] TW_DEVICE char* query_row(const RowTensor& tensor, int head, int position) const {
    return row_at(tensor, query_batch, head, query_begin + position);
  }

  [[nodiscard]] TW_DEVICE Inputs inputs(float scale) const {
    return {.scale = scale, .batch = index, .query_length = query_length, .key_length = key_length};
  }

 private:
  TW_DEVICE bool check(const Arguments& a, FaultWord word, bool good) {
    if (!good) {
      a.faults[word] = 1;
      bad = true;
    }
    return good;
  }
};

TW_DEVICE bool is_packed(const TileAxis& axis, const IndexTensor& offsets) {
  return given(offsets) && axis.packed != 0;
}

/// `offsets` are those of the axis. They are clamped, so that bad ones still give slots in range.
TW_DEVICE int first_slot(const TileAxis& axis, const IndexTensor& offsets, int sequences, int b) {
  if (!is_packed(axis, offsets)) return b * axis.slots_per_sequence;
  const int64_t most = int64_t{axis.slots - sequences} * axis.tile;
  const int64_t offset = minimum(maximum<int64_t>(entry(offsets, b), 0), most);
  return static_cast<int>(minimum(offset * axis.rows_per_position, most) / axis.tile) + b;
}

/// A tile of some sequence. It may lie outside that sequence.
struct Slot {
  int sequence;
  int tile;

  TW_DEVICE Slot(const TileAxis& axis, const IndexTensor& offsets, int sequences, int slot) : sequence(0) {
    if (!is_packed(axis, offsets)) sequence = slot / axis.slots_per_sequence;
    for (int end = sequences; is_packed(axis, offsets) && end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      const bool reached = first_slot(axis, offsets, sequences, middle) <= slot;
      sequence = reached ? middle : sequence;
      end = reached ? end : middle;
    }
    tile = slot - first_slot(axis, offsets, sequences, sequence);
  }
};

/// Consecutive rows of a sequence, which run over Heads heads first and then over positions.
template <int Heads>
struct RowBlock {
  int first_head;
  int first_row;
  int rows;  ///< Not positive if the block lies outside its sequence.

  TW_DEVICE RowBlock(const Sequence& sequence, int head, int tile, int tile_rows)
      : first_head(head),
        first_row(tile * tile_rows),
        rows(tile < 0 ? 0 : minimum(tile_rows, sequence.query_length * Heads - first_row)) {}

  /// Spare rows repeat the last real one.
  [[nodiscard]] TW_DEVICE int head(int row) const { return first_head + (first_row + minimum(row, rows - 1)) % Heads; }
  [[nodiscard]] TW_DEVICE int position(int row) const { return (first_row + minimum(row, rows - 1)) / Heads; }
};

/// Takes the fastest-varying digit off a block's number.
TW_DEVICE int take_digit(int& number, int base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

TW_DEVICE float scale_of(const Arguments& a) { return a.key_scale != nullptr ? a.scale * *a.key_scale : a.scale; }

}  // namespace tw
