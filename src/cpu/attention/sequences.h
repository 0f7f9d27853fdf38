// Where each sequence's queries and keys lie, whether they are dense, packed or paged.
#pragma once

#include <cstdint>
#include <vector>

#include "tilewright/attention.h"

namespace tilewright::cpu {

struct Sequence {
  int64_t index;  ///< The b that functions see.
  int64_t query_batch;
  int64_t query_begin;
  int64_t query_length;
  int64_t key_batch;  ///< Unused with a page table, whose row is `index`.
  int64_t key_begin;
  int64_t key_length;
};

/// Throws std::out_of_range for a bad offset, length or page id.
std::vector<Sequence> find_sequences(const AttentionInputs& inputs);

/// The unit of work: consecutive rows, which run over heads first and then over positions.
/// They read one key head, except that the decoding kernel may take several, from `key_head` on.
struct RowBlock {
  const Sequence* sequence;
  int64_t key_head;
  int64_t first_head;
  int64_t heads;
  int64_t first_row;
  int rows;
  bool few_rows;  ///< Whether the decoding kernel takes it.

  [[nodiscard]] int64_t head(int row) const { return first_head + (first_row + row) % heads; }
  [[nodiscard]] int64_t position(int row) const { return (first_row + row) / heads; }

  /// Calls `visit(row, head, position)`.
  template <class Visitor>
  void for_each_row(const Visitor& visit) const {
    int64_t h = head(0);
    int64_t i = position(0);
    for (int row = 0; row < rows; ++row) {
      visit(row, h, i);
      if (++h == first_head + heads) {
        h = first_head;
        ++i;
      }
    }
  }

  /// Of a row in a tensor laid out like the queries.
  [[nodiscard]] int64_t offset(const TensorView& tensor, int64_t h, int64_t i) const {
    return tensor.offset(sequence->query_batch, h, sequence->query_begin + i);
  }
};

/// Sets the positions of a packed tensor, laid out like the queries, that belong to no sequence.
void fill_unused_rows(const TensorView& tensor, const std::vector<Sequence>& sequences, double value);

/// Sets positions [begin, end) along dimension 2 of a tensor of rank 3 or 4.
void fill_positions(const TensorView& tensor, int64_t begin, int64_t end, double value);

}  // namespace tilewright::cpu
