#include "expr/rearrange.h"

#include <optional>

#include "expr/graph.h"

namespace tilewright::expr {
namespace {

/// The operation whose chain a node continues, if it is associative and commutative without rounding.
std::optional<Op> chain_of(const Node& node) {
  if (node.type == Type::Int && (node.op == Op::Add || node.op == Op::Sub)) return Op::Add;
  if (node.type == Type::Bool && (node.op == Op::And || node.op == Op::Or)) return node.op;
  return std::nullopt;
}

/// A chain's terms, combined by Variation.
using Parts = std::array<Expr, 4>;

/// A value as `varying * factor`, where the factor can be hoisted.
struct Scaled {
  Expr varying;
  Expr factor;
};

/// Rounding to a whole number or to a narrower dtype makes a value exact again.
std::vector<bool> depends_on_score(const Program& program) {
  std::vector<bool> result;
  for (const Node& node : program.nodes) {
    bool depends = node.is(Input::Score) || node.is(Input::Upstream);
    for (int k = 0; k < arity(node.op); ++k) depends = depends || result[node.operands[k]];
    const bool rounds = node.op == Op::Floor || node.op == Op::Round || is_narrowing_round(node.op);
    result.push_back(depends && node.type == Type::Float && !rounds);
  }
  return result;
}

Program merge_factors(const Program& program, Heads heads) {
  const std::vector<Variation> varies = variations(program, heads);
  const std::vector<bool> inexact = depends_on_score(program);
  std::vector<std::optional<Scaled>> scaled(program.nodes.size());
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int n, const Node& node, std::span<const Expr> operands) {
    if (!inexact[n] || (node.op != Op::Mul && node.op != Op::Div)) return graph.add(node, operands);
    const int side = node.op == Op::Mul && varies[node.operands[0]] <= kByRow ? 0 : 1;
    if (varies[node.operands[side]] > kByRow) return graph.add(node, operands);
    const Scaled inner = scaled[node.operands[1 - side]].value_or(Scaled{operands[1 - side], 1.0});
    const Scaled merged{inner.varying,
                        node.op == Op::Mul ? inner.factor * operands[side] : inner.factor / operands[side]};
    scaled[n] = merged;
    return merged.varying * merged.factor;
  });
  return graph.finish(outputs_of(program, values));
}

}  // namespace

Program fuse_multiply_adds(const Program& program, Heads heads) {
  const std::vector<Variation> varies = variations(program, heads);
  const std::vector<bool> inexact = depends_on_score(program);
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int n, const Node& node, std::span<const Expr> operands) {
    const auto multiply_add = [](Expr a, Expr b, Expr c) { return Graph::apply(Op::MulAdd, Type::Float, {a, b, c}); };
    for (int side = 1; inexact[n] && (node.op == Op::Add || node.op == Op::Sub) && side >= 0; --side) {
      const int product = node.operands[side];
      if (varies[product] != kByPair || graph.node(operands[side]).op != Op::Mul) continue;
      const Expr a = graph.operand(operands[side], 0);
      const Expr b = graph.operand(operands[side], 1);
      const Expr other = operands[1 - side];
      if (node.op == Op::Add) return multiply_add(a, b, other);
      // A difference fuses only where the negation can be hoisted.
      if (side == 0 && varies[node.operands[1]] != kByPair) return multiply_add(a, b, -other);
      const Node& factors = program.nodes[product];
      for (int k = 0; side == 1 && factors.op == Op::Mul && k < 2; ++k) {
        if (varies[factors.operands[k]] != kByPair)
          return k == 0 ? multiply_add(-a, b, other) : multiply_add(a, -b, other);
      }
    }
    return graph.add(node, operands);
  });
  return graph.finish(outputs_of(program, values));
}

Program regroup(const Program& program, Heads heads) {
  const std::vector<Variation> varies = variations(program, heads);
  std::vector<std::optional<Parts>> chains(program.nodes.size());
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int n, const Node& node, std::span<const Expr> operands) {
    const std::optional<Op> chain = chain_of(node);
    if (!chain || varies[n] != kByPair) return graph.add(node, operands);
    const Expr identity = *chain == Op::Add ? Expr(0) : Expr(*chain == Op::And);
    const auto parts_of = [&](int side) {
      const int operand = node.operands[side];
      Parts alone = {identity, identity, identity, identity};
      alone[varies[operand]] = operands[side];
      return chain_of(program.nodes[operand]) == chain ? chains[operand].value_or(alone) : alone;
    };
    Parts parts = parts_of(0);
    const Parts right = parts_of(1);
    for (size_t k = 0; k < parts.size(); ++k) parts[k] = graph.add(node, std::array{parts[k], right[k]});
    chains[n] = parts;
    Expr total = identity;
    for (const Expr& part : parts) total = graph.add({.op = *chain, .type = node.type}, std::array{total, part});
    return total;
  });
  return graph.finish(outputs_of(program, values));
}

Program relax(const Program& program, Heads heads) { return fuse_multiply_adds(merge_factors(program, heads), heads); }

}  // namespace tilewright::expr
