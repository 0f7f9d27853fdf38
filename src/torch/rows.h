// What the operators on rows share.
#pragma once

#include <utility>
#include <vector>

#include "core/views.h"
#include "torch/operators.h"

namespace tilewright::binding {

/// A new tensor with the model's order of dimensions in memory, and its view. An absent model gives none.
struct Fresh {
  Fresh(const TensorView& model, bool by_rows) {
    if (!model) return;
    tensor = Tensor::allocate(dense_like(model, by_rows));
    view = tensor.view();
  }

  Tensor tensor;
  TensorView view;
};

/// Only the lowest byte of a bool's slot is defined.
inline bool take_bool(Stack& stack) { return (stack.take<int64_t>() & 0xFF) != 0; }

/// Returns those that exist, as a list.
template <class... Results>
void give_present(Stack& stack, Results&... results) {
  std::vector<Tensor> list;
  list.reserve(sizeof...(results));
  ((results.tensor ? list.push_back(std::move(results.tensor)) : void()), ...);
  stack.give(std::move(list));
}

}  // namespace tilewright::binding
