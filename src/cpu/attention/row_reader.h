#pragma once

#include <span>

#include "core/memory.h"
#include "cpu/attention/sequences.h"
#include "cpu/matmul/rows.h"

namespace tilewright::cpu {

/// Finds a tensor's rows. Where their elements are not consecutive it gathers copies, so kernels see one layout.
/// Results are valid until the next call.
class RowReader {
 public:
  /// Of at most `capacity` rows at a time.
  RowReader(const TensorView& tensor, int capacity, Arena& arena);

  /// The tensor is laid out like the queries.
  [[nodiscard]] Rows rows(const RowBlock& block) const;
  /// The tensor is laid out like the keys. `first` counts within the block's sequence.
  [[nodiscard]] Rows keys(const RowBlock& block, const TensorView& page_table, int64_t first, int count) const {
    locate_keys(block, page_table, first, count);
    return located(count, 0);
  }

  /// The same in two steps, for a block with several key heads. `head` counts from its first.
  void locate_keys(const RowBlock& block, const TensorView& page_table, int64_t first, int count) const;
  [[nodiscard]] Rows located(int count, int64_t head) const;

  /// Memory to prefetch for those keys, in the block's first key head. It is exact where the elements of a row, or else
  /// those of a page, are consecutive. `pointers` is room for the result.
  Rows footprint(const RowBlock& block, const TensorView& page_table, int64_t first, int count, char** pointers) const;
  [[nodiscard]] int64_t head_bytes() const { return tensor_.strides[1] * size_of(tensor_.dtype); }

 private:
  /// With `step` bytes from one row of a page to the next.
  void find(const RowBlock& block, const TensorView& page_table, int64_t first, std::span<char*> rows,
            int64_t step) const;

  const TensorView& tensor_;
  int width_;
  char** pointers_;
  char** copies_ = nullptr;
};

}  // namespace tilewright::cpu
