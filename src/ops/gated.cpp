// The front end of activations: it validates once, for every backend, and picks one.
#include <utility>

#include "cpu/rows/rows.h"
#include "expr/gate.h"
#include "gpu/dispatch.h"
#include "gpu/rows/rows.h"
#include "ops/row_checker.h"
#include "tilewright/rows.h"

namespace tilewright {
namespace {

ops::RowChecker check_inputs(const Gated& in) {
  const std::string_view operation = in.up ? "gated" : "activation";
  const ops::RowChecker check(operation, {"x", in.input}, 0);
  expr::check_gate(operation, in.gate);
  check.that(in.up || !expr::reads_up(in.gate), "the function is a gate of (g, u), but up is missing");
  if (in.up) check.alike({"up", in.up});
  return check;
}

void run(const Gated& in, const TensorView& out, const TensorView& grad_out, const TensorView& grad_up,
         const Context& context) {
  if (out.numel() == 0) return;
  using Form = GatedJob::Form;
  Function factor = in.up ? expr::activation_factor(in.gate) : Function();
  const Form form = factor ? Form::Product : (in.up ? Form::General : Form::Unary);
  const GatedJob job{RowLayout({&out, &in.input, &in.up, &grad_out, &grad_up}, RowLayout::Rows::Any),
                     form == Form::Product ? std::move(factor) : Function(in.gate), form, static_cast<bool>(grad_out)};
  gpu::dispatch("gated", out.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::gated(*gpu, job, context);
    cpu::gated(job, context);
  });
}

}  // namespace

void gated(const Gated& inputs, const TensorView& out, const Context& context) {
  const ops::RowChecker check = check_inputs(inputs);
  check.alike({"out", out});
  check.outputs({{"out", out}}, {{"x", inputs.input}, {"up", inputs.up}});
  run(inputs, out, {}, {}, context);
}

void gated_backward(const Gated& inputs, const GatedGradients& gradients, const Context& context) {
  const ops::RowChecker check = check_inputs(inputs);
  const ops::Named grad_out{"the gradient of out", gradients.out};
  const ops::Named grad_input{"the gradient of x", gradients.input};
  const ops::Named grad_up{"the gradient of up", gradients.up};
  check.alike(grad_out);
  check.alike(grad_input);
  check.that(inputs.up || !gradients.up, "there is no up to have a gradient");
  if (inputs.up) check.alike(grad_up);
  check.outputs({grad_input, grad_up}, {{"x", inputs.input}, {"up", inputs.up}, grad_out});
  run(inputs, gradients.input, gradients.out, gradients.up, context);
}

}  // namespace tilewright
