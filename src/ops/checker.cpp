#include "ops/checker.h"

#include <algorithm>

namespace tilewright::ops {

void Checker::tensor(std::string_view name, const TensorView& view, int rank) const {
  that(static_cast<bool>(view), name, " is missing");
  that(view.device == device_, name, " is on ", view.device, ", but ", leader_, " is on ", device_);
  that(view.rank == rank, name, " must have ", rank, " dimensions, but has shape ", view);
}

void Checker::shape(std::string_view name, const TensorView& view, std::span<const int64_t> expected) const {
  tensor(name, view, static_cast<int>(expected.size()));
  that(std::equal(expected.begin(), expected.end(), view.sizes.begin()), name, " must have shape ", expected,
       ", but has ", view);
}

void Checker::dtype(std::string_view name, const TensorView& view, DType expected) const {
  that(view.dtype == expected, name, " must have dtype ", expected, ", but has ", view.dtype);
}

void Checker::like(std::string_view name, const TensorView& view, std::span<const int64_t> expected, DType type) const {
  shape(name, view, expected);
  dtype(name, view, type);
}

void Checker::indices(std::string_view name, const TensorView& view, int rank) const {
  tensor(name, view, rank);
  that(view.dtype == DType::Int32 || view.dtype == DType::Int64, name, " must have dtype int32 or int64, but has ",
       view.dtype);
}

void Checker::writable(std::string_view name, const TensorView& view, bool by_rows) const {
  if (view.numel() == 0) return;
  for (int d = 0; d < view.rank; ++d) {
    that(view.sizes[d] == 1 || view.strides[d] != 0, name, " is written, so it cannot be broadcast");
    that(view.sizes[d] == 1 || !by_rows || d + 1 < view.rank || view.strides[d] == 1, name, " must have last stride 1");
  }
}

void Checker::function(const Function& function, expr::Role role) const {
  if (!function) return;
  const std::string_view name = name_of(role);
  const expr::Signature& signature = function.definition->signature();
  const Parameters& given = function.parameters;
  that(!signature.is_gate, name, " was built as a gate");
  const bool is_mask = function.definition->program().output(0).type == expr::Type::Bool;
  that(is_mask == (role == expr::Role::Mask), name, " was built as a ", is_mask ? "mask" : "score");
  that(given.captures.size() == signature.captures.size() && given.ints.size() == signature.ints &&
           given.floats.size() == signature.floats,
       name, " takes ", signature.captures.size(), " tensors, ", signature.ints, " integers and ", signature.floats,
       " floats, which is not what was given");
  for (size_t n = 0; n < given.captures.size(); ++n) {
    const TensorView& capture = given.captures[n];
    that(capture.rank == signature.captures[n].rank && expr::type_of(capture.dtype) == signature.captures[n].type, name,
         " was traced with another kind of tensor than its capture ", n, " now is (", capture.dtype, ", ", capture.rank,
         " dimensions)");
    // A single number may stay on the CPU, as in PyTorch's own operations.
    that(capture.device == device_ || (capture.rank == 0 && capture.device.type == DeviceType::Cpu), name,
         " captures a tensor on ", capture.device, " (shape ", capture, "), but ", leader_, " is on ", device_);
  }
}

}  // namespace tilewright::ops
