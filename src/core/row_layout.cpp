#include "core/row_layout.h"

#include <algorithm>

#include "core/views.h"

namespace tilewright {
namespace {

/// Along the dimension that lies `from_end` before the last.
int64_t step_of(const TensorView& tensor, int from_end) {
  const int d = tensor.rank - 1 - from_end;
  return d >= 0 && tensor.sizes[d] > 1 ? tensor.strides[d] * size_of(tensor.dtype) : 0;
}

struct Dimension {
  int from_end;
  int64_t size;
};

}  // namespace

RowLayout::RowLayout(std::initializer_list<const TensorView*> tensors, Rows kind)
    : count(static_cast<int>(tensors.size())) {
  const TensorView& leader = **tensors.begin();
  std::array<Dimension, kMaxRank> order{};
  auto* end = order.begin();
  for (int from_end = kind == Rows::Any ? 0 : 1; from_end < leader.rank; ++from_end) {
    const Dimension dimension{from_end, leader.sizes[leader.rank - 1 - from_end]};
    if (dimension.size == 1) continue;
    auto* at = end++;
    for (; at != order.begin() && step_of(leader, at[-1].from_end) > step_of(leader, from_end); --at) *at = at[-1];
    *at = dimension;
  }

  std::array<Dimension, kMaxRank> merged{};
  int dimensions = 0;
  if (kind == Rows::LastDimension || end == order.begin()) merged[dimensions++] = {0, width_of(leader)};
  const int first_mergeable = dimensions;
  for (const auto* outer = order.begin(); outer != end; ++outer) {
    const auto continues = [&](const TensorView* tensor) {
      const Dimension& inner = merged[dimensions - 1];
      return step_of(*tensor, outer->from_end) == step_of(*tensor, inner.from_end) * inner.size;
    };
    if (dimensions > first_mergeable && std::ranges::all_of(tensors, continues)) {
      merged[dimensions - 1].size *= outer->size;
    } else {
      merged[dimensions++] = *outer;
    }
  }

  width = merged[0].size;
  rank = dimensions - 1;
  for (int d = 0; d < rank; ++d) rows *= sizes[d] = merged[d + 1].size;
  for (Operand* operand = operands.data(); const TensorView* tensor : tensors) {
    const int64_t element_step = width > 1 ? step_of(*tensor, merged[0].from_end) : size_of(tensor->dtype);
    const bool own_width = kind == Rows::LastDimension && width_of(*tensor) > 1;
    *operand = {static_cast<char*>(tensor->data), tensor->dtype, own_width ? step_of(*tensor, 0) : element_step};
    for (int d = 0; d < rank; ++d) operand->steps[d] = step_of(*tensor, merged[d + 1].from_end);
    ++operand;
  }
}

}  // namespace tilewright
