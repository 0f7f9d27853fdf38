// The front end of norms: it validates once, for every backend, and picks one.
#include <array>
#include <cmath>

#include "core/scalar.h"
#include "core/views.h"
#include "cpu/rows/rows.h"
#include "gpu/dispatch.h"
#include "gpu/rows/rows.h"
#include "ops/row_checker.h"
#include "tilewright/rows.h"

namespace tilewright {
namespace {

constexpr auto kRows = RowLayout::Rows::LastDimension;

ops::RowChecker check_inputs(const RmsNorm& in) {
  const ops::RowChecker check("rms_norm", {"x", in.input}, 1);
  check.that(in.eps >= 0 && std::isfinite(in.eps), "eps must be finite and not negative, but is ", in.eps);
  check.that(in.weight || !in.unit_offset, "unit_offset needs a weight");
  if (in.weight) {
    check.floats({"weight", in.weight});
    check.shape("weight", in.weight, std::array{width_of(in.input)});
    check.that(in.weight.dtype != DType::Float64 || in.input.dtype == DType::Float64,
               "weight has dtype float64, but x has ", in.input.dtype);
  }
  if (in.residual) check.alike({"residual", in.residual});
  return check;
}

void run(const NormJob& job, Device device, const Context& context) {
  gpu::dispatch("rms_norm", device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::norm(*gpu, job, context);
    cpu::norm(job, context);
  });
}

/// Zeros a contiguous tensor that no row contributes to.
void clear(const TensorView& tensor, const Context& context) {
  if (!tensor || tensor.numel() == 0) return;
  const size_t bytes = tensor.numel() * size_of(tensor.dtype);
  gpu::dispatch("rms_norm", tensor.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu->clear(tensor.data, bytes, context);
    std::fill_n(static_cast<char*>(tensor.data), bytes, 0);
  });
}

}  // namespace

void rms_norm(const RmsNorm& inputs, const RmsNormOutputs& outputs, const Context& context) {
  const auto& [out, sum, inverse_rms] = outputs;
  const ops::RowChecker check = check_inputs(inputs);
  check.alike({"out", out});
  check.that(inputs.residual || !sum, "residual_out needs a residual");
  if (inputs.residual) check.alike({"residual_out", sum});
  if (inverse_rms) {
    check.like("inverse_rms", inverse_rms, columns(out, 0, 1).shape(), accumulator_of(out.dtype));
    check.that(inverse_rms.is_contiguous(), "inverse_rms must be contiguous");
  }
  check.outputs({{"out", out}, {"residual_out", sum}, {"inverse_rms", inverse_rms}},
                {{"x", inputs.input}, {"residual", inputs.residual}}, {{"weight", inputs.weight}});
  if (out.numel() == 0) return clear(inverse_rms, context);
  run({RowLayout({&out, &inputs.input, &inputs.residual, &sum, &inverse_rms}, kRows), inputs.weight, inputs.eps,
       inputs.unit_offset, false},
      out.device, context);
}

void rms_norm_backward(const RmsNorm& inputs, const RmsNormGradients& gradients, const Context& context) {
  const ops::RowChecker check = check_inputs(inputs);
  const ops::Named grad_out{"the gradient of out", gradients.out};
  const ops::Named grad_sum{"the gradient of the sum", gradients.sum};
  const ops::Named grad_input{"the gradient of x", gradients.input};
  const ops::Named grad_weight{"the gradient of weight", gradients.weight};
  check.that(!inputs.residual, "the backward pass takes the forward pass's sum as x, and no residual");
  check.alike(grad_out);
  check.alike(grad_input);
  if (gradients.sum) check.alike(grad_sum);
  if (gradients.weight) {
    check.that(static_cast<bool>(inputs.weight), "there is no weight to have a gradient");
    check.like(grad_weight.name, gradients.weight, inputs.weight.shape(), inputs.weight.dtype);
    check.that(gradients.weight.is_contiguous(), grad_weight.name, " must be contiguous");
  }
  check.outputs({grad_input, grad_weight}, {{"x", inputs.input}, grad_out, grad_sum}, {{"weight", inputs.weight}});
  if (inputs.input.numel() == 0) return clear(gradients.weight, context);
  const TensorView none;
  run({RowLayout({&gradients.input, &inputs.input, &gradients.sum, &none, &none, &gradients.out}, kRows), inputs.weight,
       inputs.eps, inputs.unit_offset, true, gradients.weight},
      inputs.input.device, context);
}

}  // namespace tilewright
