// The arguments that say what a tensor's codes stand for.
#pragma once

#include <algorithm>
#include <string>

#include "core/error.h"
#include "tilewright/weights.h"
#include "torch/operators.h"

namespace tilewright::binding {

/// With leading dimensions of size 1, up to this rank.
inline TensorView with_rank(TensorView view, int rank) {
  for (; view && view.rank < rank; ++view.rank) {
    std::shift_right(view.sizes.begin(), view.sizes.end(), 1);
    std::shift_right(view.strides.begin(), view.strides.end(), 1);
    view.sizes[0] = 1;
    view.strides[0] = 0;
  }
  return view;
}

/// Python numbers dtypes as DType does.
inline DType dtype_numbered(std::string_view operation, int64_t number) {
  require(number >= 0 && number <= static_cast<int64_t>(DType::Float64), operation, ": no dtype has number ", number);
  return static_cast<DType>(number);
}

/// A `block_rows` of 0 is all of a matrix's rows.
inline Quantization blocks_of(std::string_view operation, int64_t packing, int64_t block_rows, int64_t block_depth) {
  constexpr int64_t kLargest = int64_t{1} << 30;
  require(packing >= 0 && packing <= static_cast<int64_t>(Packing::Float4), operation, ": no packing has number ",
          packing);
  require(block_rows >= 0 && block_depth >= 0 && std::max(block_rows, block_depth) <= kLargest, operation,
          ": blocks cannot be ", block_rows, " x ", block_depth);
  return {.packing = static_cast<Packing>(packing),
          .block_rows = block_rows == 0 ? kLargest : block_rows,
          .block_depth = block_depth};
}

/// Members are in the order of the schema, since each takes the next argument.
struct CodeArguments {
  static std::string schema(std::string_view prefix) {
    return concat("Tensor? ", prefix, "scales, Tensor? ", prefix, "offsets, Tensor? ", prefix, "row_scales, int ",
                  prefix, "packing, int ", prefix, "block_rows, int ", prefix, "block_depth");
  }

  Stack& stack;
  Tensor scales = stack.take_optional_tensor();
  Tensor offsets = stack.take_optional_tensor();
  Tensor row_scales = stack.take_optional_tensor();
  int64_t packing = stack.take<int64_t>();
  int64_t block_rows = stack.take<int64_t>();
  int64_t block_depth = stack.take<int64_t>();

  /// The parts of a single matrix have no dimension for matrices. One row scale may serve all rows of a matrix.
  [[nodiscard]] Quantization of(std::string_view operation, std::string_view name, const TensorView& codes) const {
    Quantization q = blocks_of(operation, packing, block_rows, block_depth);
    q.scales = with_rank(scales.view(operation, name), 3);
    q.offsets = with_rank(offsets.view(operation, name), 3);
    q.row_scales = with_rank(row_scales.view(operation, name), 2);
    if (q.row_scales.rank == 2 && q.row_scales.sizes[1] == 1 && codes.rank >= 2) {
      q.row_scales.sizes[1] = codes.sizes[codes.rank - 2];
      q.row_scales.strides[1] = 0;
    }
    return q;
  }
};

}  // namespace tilewright::binding
