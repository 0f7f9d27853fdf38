// What the operators of the matmul engine share.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "core/error.h"
#include "tilewright/moe.h"
#include "torch/operators.h"

namespace tilewright::binding {

/// The bits are those of attention's flags.
inline MatmulOptions matmul_options(int64_t flags) {
  constexpr int64_t kBatchInvariant = 4, kNamesIeee = 32, kNamesTf32 = 64, kFrameworkTf32 = 128;
  MatmulOptions options{.batch_invariant = (flags & kBatchInvariant) != 0,
                        .framework_precision = (flags & kFrameworkTf32) != 0 ? Precision::Tf32 : Precision::Ieee};
  if ((flags & kNamesTf32) != 0) options.precision = Precision::Tf32;
  if ((flags & kNamesIeee) != 0) options.precision = Precision::Ieee;
  return options;
}

/// One of an enumeration's three values.
template <class Enumeration>
Enumeration choice(std::string_view operation, std::string_view name, int64_t value) {
  require(value >= 0 && value < 3, operation, ": ", name, " must be 0, 1 or 2, not ", value);
  return static_cast<Enumeration>(value);
}

/// Allocates the gradients whose bits are set, one argument after another.
class WantedGradients {
 public:
  explicit WantedGradients(int64_t bits) : bits_(bits) {}

  TensorView next(const TensorView& of) {
    const bool wanted = (std::exchange(bits_, bits_ >> 1) & 1) != 0;
    return wanted && of ? tensors_.emplace_back(Tensor::empty(of.shape(), of.dtype, of.device)).view() : TensorView();
  }

  /// In the orientation of the weights, so that PyTorch need not copy it.
  TensorView next(const Weights& of) {
    if (of.along_depth() || (bits_ & 1) == 0) return next(of.values);
    bits_ >>= 1;
    TensorView layout = of.values;
    layout.strides = {of.columns() * of.depth(), 1, of.columns()};
    return tensors_.emplace_back(Tensor::allocate(layout)).view();
  }

  void give_to(Stack& stack) { stack.give(std::move(tensors_)); }

 private:
  int64_t bits_;
  std::vector<Tensor> tensors_;
};

}  // namespace tilewright::binding
