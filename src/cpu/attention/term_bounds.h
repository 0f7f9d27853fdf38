#pragma once

#include "cpu/interpreter/machine.h"

namespace tilewright::cpu {

/// The least and the greatest value of each of a machine's outputs, for a number of groups of its elements.
/// Integers are kept as int64, which tile-bounds programs read.
class TermBounds {
 public:
  TermBounds(const Machine& terms, int64_t groups, Arena& arena);

  /// Splits the machine's first `count` elements into groups of `group_size`, and stores them from group `first` on.
  void summarise(int64_t first, int count, int group_size) const;
  /// Makes one group cover `count` groups of `parts`.
  void merge(int64_t group, const TermBounds& parts, int64_t first_part, int count) const;
  /// Copies the group before `end` up to the next whole row of the machine's grid, whose lanes must all be valid.
  void pad(int64_t end) const;

  /// Slot 2k holds the lows of term k, and 2k + 1 its highs.
  [[nodiscard]] char* at(int slot, int64_t group) const { return data_ + slot * groups_ * 8 + group * bytes(slot / 2); }

 private:
  [[nodiscard]] int slots() const { return 2 * terms_.outputs(); }
  [[nodiscard]] int bytes(int term) const {
    return terms_.output_type(term) == expr::Type::Int ? 8 : terms_.output_bytes(term);
  }

  const Machine& terms_;
  int64_t groups_;
  char* data_;
};

}  // namespace tilewright::cpu
