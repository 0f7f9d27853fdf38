// Where the rows of an operation's tensors are, in as few dimensions as possible.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "tilewright/tensor.h"

namespace tilewright {

struct RowLayout {
  static constexpr int kMaxOperands = 10;

  /// Steps are in bytes. One that was left out has no data and no steps.
  struct Operand {
    char* data;
    DType dtype;
    int64_t element_step;
    std::array<int64_t, kMaxRank - 1> steps;

    [[nodiscard]] bool is_dense() const { return element_step == size_of(dtype); }
  };

  enum class Rows : uint8_t {
    LastDimension,  ///< Operands may differ in width.
    Any,            ///< For element-wise work: rows are made as long as memory allows.
  };

  /// The first tensor, which is not empty, gives the shape and the order of the rows. The others are broadcast to it.
  RowLayout(std::initializer_list<const TensorView*> tensors, Rows kind);

  int64_t width = 1;  ///< Of the first operand.
  int64_t rows = 1;
  int rank = 0;
  std::array<int64_t, kMaxRank - 1> sizes{};  ///< From the innermost out.
  int count;
  std::array<Operand, kMaxOperands> operands{};
};

/// Visits the rows in order, and knows where the current one starts in each of the first Count operands.
template <int Count>
class RowCursor {
 public:
  RowCursor(const RowLayout& layout, int64_t row) : layout_(layout) {
    for (int n = 0; n < Count; ++n) starts_[n] = layout.operands[n].data;
    for (int d = 0; d < layout.rank && row > 0; row /= layout.sizes[d++]) move(d, row % layout.sizes[d]);
  }

  char* operator[](int operand) const { return starts_[operand]; }

  /// The last row is followed by the first.
  [[gnu::always_inline]] void next() {
    for (int d = 0; d < layout_.rank; ++d) {
      if (index_[d] + 1 < layout_.sizes[d]) return move(d, 1);
      move(d, -index_[d]);
    }
  }

 private:
  [[gnu::always_inline]] void move(int d, int64_t by) {
    index_[d] += by;
#pragma GCC unroll 16
    for (int n = 0; n < Count; ++n) starts_[n] += by * layout_.operands[n].steps[d];
  }

  const RowLayout& layout_;
  std::array<int64_t, kMaxRank - 1> index_{};
  std::array<char*, Count> starts_{};
};

}  // namespace tilewright
