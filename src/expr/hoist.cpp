#include "expr/hoist.h"

#include "expr/graph.h"

namespace tilewright::expr {
namespace {

Variation variation_of(Input input, Heads heads) {
  switch (input) {
    case Input::Score:
    case Input::Upstream: return kByPair;
    case Input::Row: return kByRow;
    case Input::Column: return kByColumn;
    case Input::Head: return heads == Heads::Mixed ? kByRow : kUniform;
    default: return kUniform;
  }
}

Program with_outputs(const Program& program, const std::vector<int>& nodes) {
  Graph graph;
  const std::vector<Expr> values = graph.import(program);
  std::vector<Expr> outputs;
  outputs.reserve(nodes.size());
  for (const int node : nodes) outputs.push_back(values[node]);
  return graph.finish(outputs);
}

}  // namespace

std::vector<Variation> variations(const Program& program, Heads heads) {
  std::vector<Variation> result;
  result.reserve(program.nodes.size());
  for (const Node& node : program.nodes) {
    int variation = node.op == Op::Input ? variation_of(static_cast<Input>(node.slot), heads) : kUniform;
    for (int k = 0; k < arity(node.op); ++k) variation |= result[node.operands[k]];
    result.push_back(static_cast<Variation>(variation));
  }
  return result;
}

Hoisted hoist(const Program& program, Heads heads) {
  const std::vector<Variation> varies = variations(program, heads);
  std::vector<bool> crosses(program.nodes.size());
  for (const int output : program.outputs) crosses[output] = true;
  for (size_t n = 0; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    for (int k = 0; varies[n] == kByPair && k < arity(node.op); ++k) crosses[node.operands[k]] = true;
  }

  Hoisted hoisted;
  std::vector<int> row_terms;
  std::vector<int> column_terms;
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int n, const Node& node, std::span<const Expr> operands) {
    if (varies[n] == kByPair || node.op == Op::Constant) return graph.add(node, operands);
    if (!crosses[n]) return Expr(0);
    const bool column = varies[n] == kByColumn;
    std::vector<int>& terms = column ? column_terms : row_terms;
    terms.push_back(n);
    if (!column) hoisted.uniform.push_back(varies[n] == kUniform);
    return graph.leaf(column ? Op::ColumnTerm : Op::RowTerm, node.type, static_cast<int>(terms.size()) - 1);
  });
  hoisted.pairs = graph.finish(outputs_of(program, values));
  hoisted.rows = with_outputs(program, row_terms);
  hoisted.columns = with_outputs(program, column_terms);
  return hoisted;
}

}  // namespace tilewright::expr
