#include "expr/faults.h"

namespace tilewright::expr {

Expr find_fault(Graph& graph, const Program& program, const std::vector<Expr>& values) {
  std::vector<Expr> faults;
  faults.reserve(program.nodes.size());
  for (const Node& node : program.nodes) {
    const auto [a, b, c] = node.operands;
    Expr fault = false;
    if (node.op == Op::Select) {
      fault = faults[a] | where(values[a], faults[b], faults[c]);
    } else if (node.type == Type::Bool && (node.op == Op::And || node.op == Op::Or)) {
      const auto undecided = [&](int operand) { return node.op == Op::And ? values[operand] : ~values[operand]; };
      fault = (faults[a] & (faults[b] | undecided(b))) | (faults[b] & undecided(a));
    } else {
      for (int k = 0; k < arity(node.op); ++k) fault = fault | faults[node.operands[k]];
    }
    if (node.op == Op::FloorDiv || node.op == Op::Mod) fault = fault | (values[b] == 0);
    if (node.op == Op::Subscript) {
      const Expr size = graph.leaf(Op::Size, Type::Int, node.slot, node.dim);
      fault = fault | (values[b] < -size) | (values[b] >= size);
    }
    faults.push_back(fault);
  }
  return faults[program.outputs[0]];
}

}  // namespace tilewright::expr
