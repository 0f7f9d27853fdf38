#pragma once

#include <vector>

#include "expr/graph.h"

namespace tilewright::expr {

/// A bool that holds where an index out of range, or an integer division by zero, can change the program's first
/// output. What `where`, `&` or `|` discards does not count. `values` is what importing the program into `graph` gave.
Expr find_fault(Graph& graph, const Program& program, const std::vector<Expr>& values);

}  // namespace tilewright::expr
