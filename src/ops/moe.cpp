// The front end of the mixture of experts: two products forward, and four backward.
#include "core/views.h"
#include "ops/matmul.h"

namespace tilewright {
namespace {

using matmul::Epilogue;
using matmul::Matrix;
using matmul::Problem;
using matmul::Product;
using ops::Checker;

constexpr std::string_view kOperation = "moe";

Problem checked(const Moe& in) {
  const Checker check(kOperation, "x", in.x.device);
  ops::check_activations(check, "x", in.x);
  ops::check_weights(check, "w_up", in.up, in.x.dtype);
  ops::check_weights(check, "w_down", in.down, in.x.dtype);
  check.that(in.up.depth() == in.x.sizes[1], "w_up takes ", in.up.depth(), " features, but x has shape ", in.x);
  const int64_t experts = in.up.experts();
  check.that(in.down.experts() == experts, "w_down has ", in.down.experts(), " experts, but w_up has ", experts);
  check.that(in.up.columns() == in.down.depth() * (in.halves == GateLayout::Single ? 1 : 2), "w_down takes ",
             in.down.depth(), " features, so w_up must give ", 2 * in.down.depth(), " for a gate or ", in.down.depth(),
             " for an activation, but gives ", in.up.columns());
  ops::check_matrix(check, "b_up", in.up_bias, experts, in.up.columns(), in.x.dtype);
  ops::check_matrix(check, "b_down", in.down_bias, experts, in.down.columns(), in.x.dtype);
  ops::check_gate(check, kOperation, in.gate, in.halves);
  check.that(in.routing.expert_ids && in.routing.weights, "expert_ids or expert_weights is missing");
  return ops::problem_of(kOperation, in.routing, {in.x, RowOrder::Token}, experts, in.options);
}

Product up_product(const Moe& in, const TensorView& before_gate, const Matrix& gated) {
  return {.input = {in.x, RowOrder::Token},
          .weights = in.up,
          .epilogue = Epilogue::Gate,
          .bias = in.up_bias,
          .gate = &in.gate,
          .halves = in.halves,
          .before_gate = {before_gate},
          .out = gated};
}

Product down_product(const Moe& in, const Matrix& gated, const TensorView& out) {
  return {.input = gated, .weights = in.down, .bias = in.down_bias, .weighted = true, .out = {out, RowOrder::Token}};
}

void check_gradients(const Moe& in, const Problem& problem, const TensorView& before_gate, const MoeGradients& grad) {
  const Checker check(kOperation, "x", in.x.device);
  const DType dtype = problem.dtype;
  check.that(!in.up.is_quantized() && !in.down.is_quantized(), "there is no backward pass with quantised weights");
  ops::check_matrix(check, "before_gate", before_gate, problem.pairs, in.up.columns(), dtype, true);
  ops::check_matrix(check, "grad_out", grad.out, problem.tokens, in.down.columns(), dtype, true);
  ops::check_result(check, "the gradient of x", grad.x, problem.tokens, in.up.depth(), dtype);
  ops::check_weight_gradient(check, "the gradient of w_up", grad.up, in.up, dtype);
  ops::check_weight_gradient(check, "the gradient of w_down", grad.down, in.down, dtype);
  ops::check_result(check, "the gradient of b_up", grad.up_bias, problem.experts, in.up.columns(), dtype);
  ops::check_result(check, "the gradient of b_down", grad.down_bias, problem.experts, in.down.columns(), dtype);
  ops::check_routing_gradient(check, grad.routing_weights, in.routing);
}

}  // namespace

std::array<int64_t, 2> moe_shape(const Moe& layer) { return {checked(layer).tokens, layer.down.columns()}; }

void moe(const Moe& layer, const TensorView& out, const TensorView& before_gate, const Context& context) {
  const Problem problem = checked(layer);
  const Checker check(kOperation, "x", problem.device);
  ops::check_result(check, "out", out, problem.tokens, layer.down.columns(), problem.dtype, true);
  ops::check_result(check, "before_gate", before_gate, problem.pairs, layer.up.columns(), problem.dtype);
  check.that(!overlap(out, layer.x) && !(before_gate && overlap(before_gate, layer.x)), "a result overlaps x");

  ops::run_with_engine(problem, context, [&](matmul::Engine& engine) {
    const Matrix gated = engine.temporary(RowOrder::Sorted, layer.down.depth());
    engine.multiply(up_product(layer, before_gate, gated));
    ops::multiply_into(engine, problem, down_product(layer, gated, out));
  });
}

// A routing weight's gradient is grad_out . (gated down^T + bias). Taken as (grad_out down) . gated + grad_out . bias,
// it needs none of the experts' results, so the forward pass need not keep them.
void moe_backward(const Moe& layer, const TensorView& before_gate, const MoeGradients& gradients,
                  const Context& context) {
  const Problem problem = checked(layer);
  check_gradients(layer, problem, before_gate, gradients);

  ops::run_with_engine(problem, context, [&](matmul::Engine& engine) {
    const Matrix grad_out{gradients.out, RowOrder::Token};
    const bool goes_on = gradients.x || gradients.up || gradients.up_bias;
    const Matrix grad_before = goes_on ? engine.temporary(RowOrder::Sorted, layer.up.columns()) : Matrix{};
    const Matrix gated = gradients.down ? engine.temporary(RowOrder::Sorted, layer.down.depth()) : Matrix{};
    if (grad_before || gated || gradients.routing_weights) {
      engine.multiply({.input = grad_out,
                       .weights = ops::transposed(layer.down),
                       .epilogue = Epilogue::GateGradient,
                       .weighted = true,
                       .gate = &layer.gate,
                       .halves = layer.halves,
                       .before_gate = {before_gate},
                       .out = grad_before,
                       .gated = gated,
                       .routing_gradient = gradients.routing_weights,
                       .input_bias = layer.down_bias});
    }
    if (gradients.down) ops::find_weight_gradient(engine, grad_out, gated, gradients.down);
    if (gradients.down_bias) engine.sum_by_expert(grad_out, true, gradients.down_bias);
    if (gradients.up) ops::find_weight_gradient(engine, grad_before, {layer.x, RowOrder::Token}, gradients.up);
    if (gradients.up_bias) engine.sum_by_expert(grad_before, false, gradients.up_bias);
    if (gradients.x) {
      ops::multiply_into(
          engine, problem,
          {.input = grad_before, .weights = ops::transposed(layer.up), .out = {gradients.x, RowOrder::Token}});
    }
  });
}

std::string explain_moe(const Moe& layer, const Context& context) {
  const Problem problem = checked(layer);
  const auto engine = ops::engine_for(problem, context);
  const Matrix gated{TensorView(nullptr, problem.dtype, {problem.pairs, layer.down.depth()}, problem.device)};
  const TensorView out(nullptr, problem.dtype, {problem.tokens, layer.down.columns()}, problem.device);
  return concat("up: ", engine->explain(up_product(layer, {}, gated)),
                "\ndown: ", engine->explain(down_product(layer, gated, out)));
}

}  // namespace tilewright
