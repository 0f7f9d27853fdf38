#pragma once

#include <vector>

#include "expr/graph.h"

namespace tilewright::expr {

/// The derivative of the program's first output by one of its float nodes.
/// `values` is what importing the program gave; the result lies in the same graph.
Expr differentiate(const Program& program, const std::vector<Expr>& values, int variable);

}  // namespace tilewright::expr
