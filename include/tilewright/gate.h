// Gates and activations: element-wise formulas in the expression language, whose derivatives are derived.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "tilewright/expr.h"

namespace tilewright {

/// `body(g, u)` combines an element of the gate projection with one of the up projection. It cannot load tensors.
Function make_gate(const std::function<Expr(Expr, Expr)>& body);
/// A gate of one input.
Function make_activation(const std::function<Expr(Expr)>& body);

/// "swiglu", "geglu", "geglu_tanh", "reglu", "fatrelu" (threshold = 0) or GPT-OSS's "clamped_swiglu" (alpha = 1.702,
/// limit = 7). `numbers` replace all of those defaults, if given.
Function named_gate(std::string_view name, std::vector<double> numbers = {});
/// "silu", "gelu", "gelu_tanh", "gelu_quick", "relu", "relu2", "sigmoid" or "identity".
Function named_activation(std::string_view name);

}  // namespace tilewright
