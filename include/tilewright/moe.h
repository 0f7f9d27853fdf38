// Grouped matrix products and the mixture of experts. A bad argument throws std::invalid_argument, before anything is
// written. Matrices of activations have last stride 1, and share one dtype with the biases, and with weights
// that are not quantised. Quantised weights have no backward pass.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tilewright/context.h"
#include "tilewright/expr.h"
#include "tilewright/gpu.h"
#include "tilewright/route.h"
#include "tilewright/weights.h"

namespace tilewright {

/// What a matrix has a row for: each token, each pair, or each pair in order of experts.
enum class RowOrder : uint8_t { Token, Pair, Sorted };

/// Where a gate's two inputs lie among a product's columns. An activation has a single one.
enum class GateLayout : uint8_t { Single, Concatenated, Interleaved };

struct MatmulOptions {
  /// A row's bits then do not depend on the other rows, which costs speed when rows are few.
  bool batch_invariant = false;
  /// Of float32 products on a GPU, as for attention.
  std::optional<Precision> precision;
  Precision framework_precision = Precision::Ieee;
};

/// For each pair, `routing.weights * gate(x W^T + bias)` with its expert's W and bias.
struct GroupedLinear {
  TensorView x;  ///< [rows, depth]
  RowOrder x_rows = RowOrder::Token;
  Weights weights;
  TensorView bias;  ///< [E, columns]; optional
  Routing routing;  ///< Without `token_ids`
  Function gate;    ///< Optional
  GateLayout halves = GateLayout::Single;
  RowOrder out_rows = RowOrder::Pair;  ///< With Token, each token's pairs are summed. A skipped pair gives zeros.
  MatmulOptions options;
  /// With quantised weights, x may hold the codes of one matrix. The bias and the result then have `dtype`.
  Quantization x_quantization = {};
  DType dtype = DType::BFloat16;
};

/// `out` is given. The others are results, each optional, and shaped like what they are the gradient of.
struct GroupedLinearGradients {
  TensorView out;
  TensorView x;
  TensorView weights;  ///< In either orientation
  TensorView bias;
  TensorView routing_weights;  ///< Contiguous
};

/// Checks the arguments, and gives the sizes of the result.
std::array<int64_t, 2> grouped_linear_shape(const GroupedLinear& linear);
void grouped_linear(const GroupedLinear& linear, const TensorView& out, const Context& context = {});
/// Names the kernels that `grouped_linear` would run.
std::string explain_grouped_linear(const GroupedLinear& linear, const Context& context = {});
/// Takes no gate.
void grouped_linear_backward(const GroupedLinear& linear, const GroupedLinearGradients& gradients,
                             const Context& context = {});

/// For each token, the sum over its pairs of `routing.weights * (gate(x up^T + up_bias) down^T + down_bias)`.
struct Moe {
  TensorView x;          ///< [T, H]
  Weights up;            ///< [E, 2I, H], or [E, I, H] with GateLayout::Single
  Weights down;          ///< [E, O, I]
  TensorView up_bias;    ///< Optional
  TensorView down_bias;  ///< Optional
  Routing routing;       ///< With `expert_ids` and `weights`
  Function gate;
  GateLayout halves = GateLayout::Concatenated;
  MatmulOptions options;
};

/// As GroupedLinearGradients.
struct MoeGradients {
  TensorView out;
  TensorView x;
  TensorView up;
  TensorView down;
  TensorView up_bias;
  TensorView down_bias;
  TensorView routing_weights;
};

/// Checks the arguments, and gives the sizes of the result.
std::array<int64_t, 2> moe_shape(const Moe& layer);
/// `before_gate`, [pairs, columns of up], is optional. It is all that the backward pass needs from this one.
void moe(const Moe& layer, const TensorView& out, const TensorView& before_gate = {}, const Context& context = {});
void moe_backward(const Moe& layer, const TensorView& before_gate, const MoeGradients& gradients,
                  const Context& context = {});
/// Names the kernels that `moe` would run.
std::string explain_moe(const Moe& layer, const Context& context = {});

}  // namespace tilewright
