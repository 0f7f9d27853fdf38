#include "ops/matmul.h"

#include <array>
#include <utility>

#include "cpu/matmul/engine.h"
#include "expr/gate.h"
#include "gpu/dispatch.h"
#include "gpu/matmul/engine.h"
#include "ops/quantization.h"

namespace tilewright::ops {
namespace {

using matmul::Matrix;

bool is_wide_float(DType dtype) { return dtype >= DType::Float16; }

void check_orientation(const Checker& check, std::string_view name, const TensorView& view) {
  check.that(Weights{view}.along_depth() || view.strides[1] == 1 || view.sizes[1] <= 1, name,
             " must have stride 1 in one of its last two dimensions");
}

/// Gives the number of pairs.
int64_t check_choices(const Checker& check, Routing& routing, const Matrix& x, int64_t experts) {
  const TensorView& ids = routing.expert_ids;
  if (ids) {
    check.that(!routing.ends && !routing.order, "expert_ids leave no use for ends or order");
    check.that(ids.rank == 1 || ids.rank == 2, "expert_ids must have shape [tokens, top_k] or [pairs], but has ", ids);
    check.indices("expert_ids", ids, ids.rank);
    if (ids.rank == 2) routing.top_k = ids.sizes[1];
    return ids.numel();
  }
  if (routing.ends) {
    check.indices("ends", routing.ends, 1);
    check.that(routing.ends.sizes[0] == experts, "ends must have ", experts, " entries, one per expert, but has shape ",
               routing.ends);
  } else {
    check.that(experts == 1 && !routing.order, "expert_ids or ends must say which of ", experts, " experts gets a row");
  }
  if (!routing.order) return x.view.sizes[0] * (x.order == RowOrder::Token ? routing.top_k : 1);
  check.indices("order", routing.order, 1);
  return routing.order.sizes[0];
}

std::unique_ptr<matmul::Engine> make_engine(gpu::Gpu* gpu, const matmul::Problem& problem, const Context& context) {
  return gpu != nullptr ? gpu::matmul_engine(*gpu, problem, context) : cpu::matmul_engine(problem, context);
}

}  // namespace

void check_activations(const Checker& check, std::string_view name, const TensorView& x) {
  check.tensor(name, x, 2);
  check.that(is_wide_float(x.dtype), name, " must have dtype float16, bfloat16, float32 or float64, but has ", x.dtype);
  check.that(x.sizes[0] <= kMaxPairs, name, " has ", x.sizes[0], " rows; the limit is ", kMaxPairs);
  check_matrix(check, name, x, x.sizes[0], x.sizes[1], x.dtype);
}

void check_matrix(const Checker& check, std::string_view name, const TensorView& view, int64_t rows, int64_t width,
                  DType dtype, bool needed) {
  if (!view && !needed) return;
  check.like(name, view, std::array{rows, width}, dtype);
  check.that(view.strides[1] == 1 || width <= 1 || rows == 0, name, " must have last stride 1");
}

void check_result(const Checker& check, std::string_view name, const TensorView& view, int64_t rows, int64_t width,
                  DType dtype, bool needed) {
  check_matrix(check, name, view, rows, width, dtype, needed);
  if (view) check.writable(name, view, true);
}

void check_weights(const Checker& check, std::string_view name, const Weights& weights, DType dtype) {
  check.tensor(name, weights.values, 3);
  if (is_described(weights.quantization)) {
    check_quantized_weights(check, name, weights);
    check.that(dtype != DType::Float64, name, " is quantised, so x cannot have dtype float64");
  } else {
    check.dtype(name, weights.values, dtype);
  }
  check.that(weights.experts() >= 1 && weights.experts() <= kMaxExperts, name, " must have 1 to ", kMaxExperts,
             " experts, but has shape ", weights.values);
  check.that(weights.columns() <= kMaxPairs && weights.depth() <= kMaxPairs, name, " has shape ", weights.values,
             "; the limit on each size is ", kMaxPairs);
  check_orientation(check, name, weights.values);
}

void check_weight_gradient(const Checker& check, std::string_view name, const TensorView& gradient,
                           const Weights& weights, DType dtype) {
  if (!gradient) return;
  check.like(name, gradient, weights.values.shape(), dtype);
  check.writable(name, gradient, false);
  check_orientation(check, name, gradient);
}

void check_routing_gradient(const Checker& check, const TensorView& gradient, const Routing& routing) {
  if (!gradient) return;
  check.tensor("expert_weights", routing.weights, gradient.rank);
  check.like("the gradient of expert_weights", gradient, routing.weights.shape(), routing.weights.dtype);
  check.that(gradient.is_contiguous(), "the gradient of expert_weights must be contiguous");
}

void check_gate(const Checker& check, std::string_view operation, const Function& gate, GateLayout halves) {
  check.that(static_cast<bool>(gate), "gate is missing");
  expr::check_gate(operation, gate);
  check.that(halves != GateLayout::Single || !expr::reads_up(gate),
             "gate takes two inputs, but the weights give it one");
}

matmul::Problem problem_of(std::string_view operation, const Routing& routing, const Matrix& x, int64_t experts,
                           const MatmulOptions& options) {
  const Checker check(operation, "x", x.view.device);
  check.that(routing.top_k >= 1 && routing.top_k <= kMaxPairs, "top_k must be 1 to ", kMaxPairs, ", not ",
             routing.top_k);
  matmul::Problem problem{operation, routing, 0, x.view.sizes[0], experts, x.view.dtype, x.view.device, options};
  const int64_t pairs = problem.pairs = check_choices(check, problem.routing, x, experts);
  check.that(pairs <= kMaxPairs, pairs, " pairs of a token and an expert are too many; the limit is ", kMaxPairs);
  const TensorView& ids = routing.expert_ids;
  const int64_t top_k = problem.routing.top_k;
  if (routing.token_ids) {
    check.that(ids.rank == 1 && top_k == 1, "with token_ids, expert_ids must have one dimension");
    check.indices("token_ids", routing.token_ids, 1);
    check.shape("token_ids", routing.token_ids, ids.shape());
  } else {
    check.that(ids.rank == 2 || pairs % top_k == 0, "top_k is ", top_k, ", which does not divide ", pairs, " pairs");
    problem.tokens = ids.rank == 2 ? ids.sizes[0] : pairs / top_k;
    check.that(x.view.sizes[0] == problem.rows(x.order), "x must have ", problem.rows(x.order), " rows, one per ",
               x.order == RowOrder::Token ? "token" : "pair", " of ", ids ? "expert_ids" : "order", ", but has shape ",
               x.view);
  }
  if (const TensorView& weights = routing.weights) {
    if (weights.rank == 1) {
      check.shape("expert_weights", weights, std::array{pairs});
    } else {
      check.that(!routing.token_ids, "with token_ids, expert_weights must have one dimension");
      check.shape("expert_weights", weights, std::array{problem.tokens, top_k});
    }
    check.that(is_wide_float(weights.dtype), "expert_weights must have a float dtype, but has ", weights.dtype);
  }
  return problem;
}

void run_with_engine(const matmul::Problem& problem, const Context& context,
                     const std::function<void(matmul::Engine&)>& run) {
  gpu::dispatch(problem.operation, problem.device, [&](gpu::Gpu* gpu) { run(*make_engine(gpu, problem, context)); });
}

std::unique_ptr<const matmul::Engine> engine_for(const matmul::Problem& problem, const Context& context) {
  return make_engine(gpu::gpu_for(problem.device), problem, context);
}

Weights transposed(const Weights& weights) {
  Weights result = weights;
  std::swap(result.values.sizes[1], result.values.sizes[2]);
  std::swap(result.values.strides[1], result.values.strides[2]);
  return result;
}

void multiply_into(matmul::Engine& engine, const matmul::Problem& problem, matmul::Product product) {
  const Matrix out = product.out;
  if (out.order == RowOrder::Token && (problem.routing.top_k != 1 || problem.routing.token_ids)) {
    // A row per pair, summed afterwards, keeps the order of additions fixed and lets all experts run at once.
    product.out = engine.temporary(RowOrder::Pair, out.width());
    engine.multiply(product);
    engine.sum_by_token(product.out.view, out.view);
  } else {
    engine.multiply(product);
    engine.clear_skipped(out);
  }
}

void find_weight_gradient(matmul::Engine& engine, const Matrix& grad_out, const Matrix& input,
                          const TensorView& gradient) {
  if (Weights{gradient}.along_depth()) return engine.sum_outer_products(grad_out, input, gradient);
  engine.sum_outer_products(input, grad_out, transposed({gradient}).values);
}

}  // namespace tilewright::ops
