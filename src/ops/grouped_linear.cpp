// The front end of a single grouped product.
#include <utility>

#include "core/fork_safety.h"
#include "core/views.h"
#include "ops/matmul.h"
#include "ops/quantization.h"
#include "tilewright/gate.h"
#include "tilewright/quantize.h"

namespace tilewright {
namespace {

using matmul::Epilogue;
using matmul::Matrix;
using matmul::Problem;
using matmul::Product;
using ops::Checker;

constexpr std::string_view kOperation = "grouped_linear";

Weights codes_of_x(const GroupedLinear& in) { return {ops::as_matrices(in.x), in.x_quantization}; }

/// What x would be without quantisation, but for its memory.
TensorView checked_x(const Checker& check, const GroupedLinear& in) {
  if (!ops::is_described(in.x_quantization)) return in.x;
  check.tensor("x", in.x, 2);
  const Weights x = codes_of_x(in);
  ops::check_codes(check, "x", x);
  check.that(in.weights.is_quantized(), "x is quantised, so weight must be too");
  const DType other = in.weights.values.dtype;
  check.that(!is_float8(in.x.dtype) || !is_float8(other) ||
                 (in.x.dtype == DType::Float8E4M3Fnuz) == (other == DType::Float8E4M3Fnuz),
             "x and weight mix FP8 flavours: ", in.x.dtype, " and ", other);
  return {nullptr, in.dtype, {x.columns(), x.depth()}, in.x.device};
}

Problem checked(const GroupedLinear& in) {
  const bool is_dense = !in.routing.expert_ids && !in.routing.ends && in.weights.experts() == 1;
  const std::string_view operation = is_dense ? "linear" : kOperation;
  const Checker check(operation, "x", in.x.device);
  const Weights& weights = in.weights;
  const TensorView x = checked_x(check, in);
  ops::check_activations(check, "x", x);
  ops::check_weights(check, "weight", weights, x.dtype);
  check.that(weights.depth() == x.sizes[1], "weight takes ", weights.depth(), " features, but x has shape ", x);
  ops::check_matrix(check, "bias", in.bias, weights.experts(), weights.columns(), x.dtype);
  if (in.gate || in.halves != GateLayout::Single) ops::check_gate(check, operation, in.gate, in.halves);
  check.that(in.halves == GateLayout::Single || weights.columns() % 2 == 0,
             "a gate needs an even number of features, but weight gives ", weights.columns());
  check.that(!in.routing.token_ids, "token_ids are only for moe");
  return ops::problem_of(operation, in.routing, {x, in.x_rows}, weights.experts(), in.options);
}

/// Codes and their blocks' scales fit the dtype exactly in most formats. Row scales would not, so they wait.
Weights take_codes(Product& product, const GroupedLinear& in) {
  Weights codes = codes_of_x(in);
  product.input_quantization = {.row_scales = std::exchange(codes.quantization.row_scales, {})};
  return codes;
}

bool needs_decoding(const matmul::Engine& engine, const Product& product) {
  return ops::is_described(product.input_quantization) && !engine.multiplies_codes(product);
}

Product product_of(const GroupedLinear& in, const TensorView& out) {
  return {.input = {in.x, in.x_rows},
          .weights = in.weights,
          .epilogue = in.gate ? Epilogue::Gate : Epilogue::Plain,
          .bias = in.bias,
          .weighted = static_cast<bool>(in.routing.weights),
          .gate = in.gate ? &in.gate : nullptr,
          .halves = in.halves,
          .out = {out, in.out_rows},
          .input_quantization = in.x_quantization};
}

int64_t width_of(const GroupedLinear& in) { return in.weights.columns() / (in.halves == GateLayout::Single ? 1 : 2); }

void check_gradients(const GroupedLinear& in, const Problem& problem, const GroupedLinearGradients& grad) {
  const Checker check(kOperation, "x", in.x.device);
  check.that(!in.gate, "there is no backward pass with a gate");
  check.that(!in.weights.is_quantized(), "there is no backward pass with quantised weights");
  ops::check_matrix(check, "grad_out", grad.out, problem.rows(in.out_rows), width_of(in), problem.dtype, true);
  ops::check_result(check, "the gradient of x", grad.x, in.x.sizes[0], in.x.sizes[1], problem.dtype);
  check.that(!grad.x || !overlap(grad.x, grad.out), "the gradient of x overlaps grad_out");
  ops::check_weight_gradient(check, "the gradient of weight", grad.weights, in.weights, problem.dtype);
  ops::check_result(check, "the gradient of bias", grad.bias, problem.experts, width_of(in), problem.dtype);
  ops::check_routing_gradient(check, grad.routing_weights, in.routing);
}

}  // namespace

std::array<int64_t, 2> grouped_linear_shape(const GroupedLinear& linear) {
  return {checked(linear).rows(linear.out_rows), width_of(linear)};
}

void grouped_linear(const GroupedLinear& linear, const TensorView& out, const Context& context) {
  const Problem problem = checked(linear);
  ops::check_result(Checker(kOperation, "x", problem.device), "out", out, problem.rows(linear.out_rows),
                    width_of(linear), problem.dtype, true);
  require(!overlap(out, linear.x), kOperation, ": out overlaps x");
  ops::run_with_engine(problem, context, [&](matmul::Engine& engine) {
    Product product = product_of(linear, out);
    if (needs_decoding(engine, product)) {
      product.input = engine.temporary(linear.x_rows, linear.weights.depth());
      dequantize(take_codes(product, linear), ops::as_matrices(product.input.view), context);
    }
    ops::multiply_into(engine, problem, product);
  });
}

std::string explain_grouped_linear(const GroupedLinear& linear, const Context& context) {
  const Problem problem = checked(linear);
  const auto engine = ops::engine_for(problem, context);
  Product product =
      product_of(linear, {nullptr, problem.dtype, {problem.rows(linear.out_rows), width_of(linear)}, problem.device});
  if (!needs_decoding(*engine, product)) return engine->explain(product);
  product.input.view = {
      nullptr, problem.dtype, {linear.x.sizes[0], take_codes(product, linear).depth()}, problem.device};
  return concat("x is decoded first; ", engine->explain(product));
}

void grouped_linear_backward(const GroupedLinear& linear, const GroupedLinearGradients& gradients,
                             const Context& context) {
  const Problem problem = checked(linear);
  check_gradients(linear, problem, gradients);

  ops::run_with_engine(problem, context, [&](matmul::Engine& engine) {
    const Matrix grad_out{gradients.out, linear.out_rows};
    const bool weighted = static_cast<bool>(linear.routing.weights);
    Matrix input{linear.x, linear.x_rows};
    Product back{.input = grad_out, .weights = ops::transposed(linear.weights), .out = {gradients.x, linear.x_rows}};
    if (weighted) {
      // This is the second half of a mixture of experts whose gate does nothing.
      back.epilogue = Epilogue::GateGradient;
      back.weighted = true;
      back.gate = &initialize_once([] { return named_activation("identity"); });
      back.before_gate = input;
      if (gradients.weights) input = back.gated = engine.temporary(RowOrder::Sorted, input.width());
      back.routing_gradient = gradients.routing_weights;
      back.input_bias = linear.bias;
    }
    if (gradients.x) {
      ops::multiply_into(engine, problem, back);
    } else if (back.gated || back.routing_gradient) {
      engine.multiply(back);
    }
    if (gradients.weights) ops::find_weight_gradient(engine, grad_out, input, gradients.weights);
    if (gradients.bias) engine.sum_by_expert(grad_out, weighted, gradients.bias);
  });
}

}  // namespace tilewright
