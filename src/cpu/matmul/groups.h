#pragma once

#include <vector>

#include "core/matmul.h"

namespace tilewright::cpu {

void sort_by_expert(const matmul::Problem& problem, int32_t* ends, int32_t* order);

/// A problem's pairs in order of experts. Skipped pairs come last.
class Groups {
 public:
  struct Slot {
    int32_t pair;
    int32_t token;
    double weight;
  };

  /// Throws std::out_of_range for a bad index.
  explicit Groups(const matmul::Problem& problem);

  /// The first position of an expert's pairs. Skipped pairs count as those of the expert after the last.
  [[nodiscard]] int begin(int64_t expert) const { return offsets_[expert]; }
  [[nodiscard]] int count(int64_t expert) const { return offsets_[expert + 1] - offsets_[expert]; }
  [[nodiscard]] const Slot& operator[](int position) const { return slots_[position]; }
  [[nodiscard]] bool is_skipped(int64_t pair) const { return skipped_[pair]; }
  /// A token's pairs run from here to the next token's first.
  [[nodiscard]] int64_t first_pair(int64_t token) const {
    return first_pairs_.empty() ? token * top_k_ : first_pairs_[token];
  }

  [[nodiscard]] char* row(const matmul::Matrix& matrix, int position) const {
    if (matrix.order == RowOrder::Sorted) return matrix.view.address(position);
    return matrix.view.address(matrix.order == RowOrder::Pair ? slots_[position].pair : slots_[position].token);
  }

 private:
  void adopt(const matmul::Problem& problem, int32_t* pairs);
  void find_tokens(const matmul::Problem& problem);

  int64_t top_k_;
  std::vector<int32_t> offsets_;
  std::vector<Slot> slots_;
  std::vector<bool> skipped_;
  std::vector<int32_t> first_pairs_;
};

}  // namespace tilewright::cpu
