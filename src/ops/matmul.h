// What the front ends of the matmul engine share: checks, the choice of backend, and two short compositions.
#pragma once

#include <functional>
#include <memory>

#include "core/matmul.h"
#include "ops/checker.h"

namespace tilewright::ops {

/// The leading operand, whose dtype all others have.
void check_activations(const Checker& check, std::string_view name, const TensorView& x);
/// A matrix of exactly this shape, with last stride 1. An absent one passes unless it is `needed`.
void check_matrix(const Checker& check, std::string_view name, const TensorView& view, int64_t rows, int64_t width,
                  DType dtype, bool needed = false);
/// The same for a result.
void check_result(const Checker& check, std::string_view name, const TensorView& view, int64_t rows, int64_t width,
                  DType dtype, bool needed = false);
void check_weights(const Checker& check, std::string_view name, const Weights& weights, DType dtype);
/// These two pass an absent gradient.
void check_weight_gradient(const Checker& check, std::string_view name, const TensorView& gradient,
                           const Weights& weights, DType dtype);
void check_routing_gradient(const Checker& check, const TensorView& gradient, const Routing& routing);
void check_gate(const Checker& check, std::string_view operation, const Function& gate, GateLayout halves);

/// Checks the routing against `x`, and counts its pairs and tokens.
matmul::Problem problem_of(std::string_view operation, const Routing& routing, const matmul::Matrix& x, int64_t experts,
                           const MatmulOptions& options);

/// Calls `run` with an engine of the problem's device.
void run_with_engine(const matmul::Problem& problem, const Context& context,
                     const std::function<void(matmul::Engine&)>& run);
/// An engine that only explains products. `problem` and `context` must outlive it.
std::unique_ptr<const matmul::Engine> engine_for(const matmul::Problem& problem, const Context& context);

/// The weights of the product that carries a gradient back.
Weights transposed(const Weights& weights);

/// Writes every row of `product.out`, which may have a row per token.
void multiply_into(matmul::Engine& engine, const matmul::Problem& problem, matmul::Product product);

/// Fills `gradient`, in whichever orientation it has.
void find_weight_gradient(matmul::Engine& engine, const matmul::Matrix& grad_out, const matmul::Matrix& input,
                          const TensorView& gradient);

}  // namespace tilewright::ops
