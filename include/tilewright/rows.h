// Operations on the rows of a tensor, which lie along its last dimension: activations, norms and rotary.
//
// Tensors have any strides and one dtype, unless stated: float16, bfloat16, float32 or, on the CPU, float64.
// An output may be exactly one of the inputs. Any other overlap, and any bad argument, throws std::invalid_argument
// before anything is written.
#pragma once

#include "tilewright/context.h"
#include "tilewright/gate.h"

namespace tilewright {

/// `gate(input, up)` of each element. In a gate of the form `a(g) * u`, `a(g)` is rounded to the dtype first.
struct Gated {
  Function gate;
  TensorView input;
  TensorView up;  ///< Like the input; left out for an activation
};

struct GatedGradients {
  TensorView out;    ///< Given
  TensorView input;  ///< Written
  TensorView up;     ///< Written, if there is an `up`
};

void gated(const Gated& inputs, const TensorView& out, const Context& context = {});
void gated_backward(const Gated& inputs, const GatedGradients& gradients, const Context& context = {});

/// `x * rsqrt(mean(x * x) + eps) * weight` of each row, rounded once.
struct RmsNorm {
  TensorView input;
  TensorView weight;  ///< [width], in any of the dtypes; optional
  double eps = 1e-6;
  bool unit_offset = false;  ///< The factor is 1 + weight
  TensorView residual;       ///< Optional: x is then input + residual, rounded to the dtype
};

struct RmsNormOutputs {
  TensorView out;
  TensorView sum;          ///< x; needed if there is a residual
  TensorView inverse_rms;  ///< Optional: [..., 1] of float32, or of float64 for float64 rows
};

struct RmsNormGradients {
  TensorView out;     ///< Given
  TensorView sum;     ///< Given; optional, and added to the input's
  TensorView input;   ///< Written; it is the residual's too
  TensorView weight;  ///< Written, in the weight's dtype; optional
};

void rms_norm(const RmsNorm& inputs, const RmsNormOutputs& outputs, const Context& context = {});
/// After a forward pass with a residual, pass its `sum` as the input, and no residual.
void rms_norm_backward(const RmsNorm& inputs, const RmsNormGradients& gradients, const Context& context = {});

/// Turns R pairs among the first 2R elements of each row, and copies the rest.
struct Rotary {
  TensorView input;
  TensorView out;
  TensorView key;  ///< Optional: a second input, whose other dimensions may differ
  TensorView key_out;
  TensorView cos;  ///< [..., R], broadcast over the rows; of the input's dtype or float32
  TensorView sin;
  bool interleaved = false;  ///< Pairs are (2n, 2n + 1), not (n, n + R)
  bool full_tables = false;  ///< The tables are [..., 2R]: each element of a pair has its own entry
  bool inverse = false;      ///< Applies the transposed rotation, which is also the backward pass
};

void rotary(const Rotary& call, const Context& context = {});

/// The same for pairs that lie in two tensors: `first * cos - second * sin` and `first * sin + second * cos`.
struct PairRotation {
  TensorView first;
  TensorView second;
  TensorView out_first;
  TensorView out_second;
  TensorView cos;  ///< Broadcast to the shape of `first`
  TensorView sin;
  bool inverse = false;
};

void rotate_pairs(const PairRotation& call, const Context& context = {});

}  // namespace tilewright
