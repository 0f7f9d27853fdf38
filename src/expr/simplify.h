#pragma once

#include <optional>
#include <span>

#include "expr/graph.h"

namespace tilewright::expr {

/// Something simpler that has the node's value, NaN included, if a local rule gives one.
std::optional<Expr> simplify(Graph& graph, const Node& node, std::span<const Expr> operands);

}  // namespace tilewright::expr
