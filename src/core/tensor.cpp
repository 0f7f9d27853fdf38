#include "tilewright/tensor.h"

#include "core/error.h"

namespace tilewright {

TensorView::TensorView(const void* memory, DType type, std::initializer_list<int64_t> shape, Device where)
    : TensorView(memory, type, std::span(shape.begin(), shape.size()), {}, where) {}

TensorView::TensorView(const void* memory, DType type, std::span<const int64_t> shape, std::span<const int64_t> steps,
                       Device where)
    : data(const_cast<void*>(memory)), dtype(type), device(where), rank(static_cast<int>(shape.size())) {
  require(rank <= kMaxRank, "a tensor has at most ", kMaxRank, " dimensions, but the shape is ", shape);
  require(steps.empty() || steps.size() == shape.size(), "strides ", steps, " do not match shape ", shape);
  int64_t dense = 1;
  for (int d = rank - 1; d >= 0; --d) {
    sizes[d] = shape[d];
    strides[d] = steps.empty() ? dense : steps[d];
    require(sizes[d] >= 0 && strides[d] >= 0, "shape ", shape, " and strides ", steps, " must not be negative");
    dense *= sizes[d];
  }
}

}  // namespace tilewright
