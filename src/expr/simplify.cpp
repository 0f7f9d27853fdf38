#include "expr/simplify.h"

namespace tilewright::expr {
namespace {

using Result = std::optional<Expr>;

/// Wraps a chain of sums once, at its end, so that `regroup` still sees the whole chain.
Result simplify_wrapped_sum(Graph& graph, Op wrap, Expr sum) {
  const auto is_wrapped = [&](int side) { return graph.node(graph.operand(sum, side)).op == wrap; };
  if (!is_wrapped(0) && !is_wrapped(1)) return std::nullopt;
  const auto unwrap = [&](int side) {
    const Expr term = graph.operand(sum, side);
    return is_wrapped(side) ? graph.operand(term, 0) : term;
  };
  return Graph::apply(wrap, Type::Int, {Graph::apply(graph.node(sum).op, Type::Int, {unwrap(0), unwrap(1)})});
}

Result simplify_unary(Graph& graph, Op op, Expr x) {
  const Op inner = graph.node(x).op;
  if (is_wrap(op) && (inner == Op::Add || inner == Op::Sub)) return simplify_wrapped_sum(graph, op, x);
  // A 0-d capture, whose offset is constant, may be passed by value, and so must be read as one type.
  if (op == Op::ToFloat && inner == Op::Load && x.type() == Type::Double && !Graph::as_constant(graph.operand(x, 0))) {
    return graph.add({.op = Op::Load, .type = Type::Float, .slot = graph.node(x).slot},
                     std::array{graph.operand(x, 0)});
  }
  if (op == inner && (op == Op::Neg || op == Op::Not)) return graph.operand(x, 0);
  if (op == inner && (op == Op::Abs || op == Op::Floor || op == Op::Round)) return x;
  if (op == Op::Not && (inner == Op::Less || inner == Op::LessEqual) && graph.operand(x, 0).type() == Type::Int) {
    const Expr a = graph.operand(x, 0);
    const Expr b = graph.operand(x, 1);
    return inner == Op::Less ? b <= a : b < a;
  }
  return std::nullopt;
}

/// Rules for a constant on the right.
Result simplify_identity(Op op, Expr x, Expr constant) {
  const bool zero = is_constant(constant, 0);
  const bool one = is_constant(constant, 1);
  const bool all_bits = x.type() == Type::Bool ? one : is_constant(constant, -1);
  switch (op) {
    case Op::Add:
    case Op::Sub:
    case Op::Xor:
    case Op::ShiftLeft:
    case Op::ShiftRight: return zero ? Result(x) : std::nullopt;
    case Op::Mul:
      if (zero && x.type() == Type::Int) return constant;
      return one ? Result(x) : std::nullopt;
    case Op::Div:
    case Op::FloorDiv: return one ? Result(x) : std::nullopt;
    case Op::And:
    case Op::Or:
      if (!zero && !all_bits) return std::nullopt;
      return zero == (op == Op::And) ? constant : x;
    default: return std::nullopt;
  }
}

Result simplify_repeated(Op op, Expr x) {
  if (op == Op::And || op == Op::Or || op == Op::Min || op == Op::Max) return x;
  if (is_real(x.type())) return std::nullopt;
  if (op == Op::Sub) return 0;
  if (op == Op::Equal || op == Op::LessEqual || op == Op::Less) return op != Op::Less;
  return std::nullopt;
}

Result simplify_binary(Op op, Expr a, Expr b) {
  if (Graph::same(a, b)) return simplify_repeated(op, a);
  if (Graph::as_constant(b)) return simplify_identity(op, a, b);
  if (op == Op::Sub && a.type() == Type::Int && is_constant(a, 0)) return -b;
  const bool symmetric = op == Op::Add || op == Op::Mul || op == Op::And || op == Op::Or || op == Op::Xor;
  return symmetric && Graph::as_constant(a) ? simplify_identity(op, b, a) : std::nullopt;
}

Result simplify_select(Graph& graph, Expr condition, Expr a, Expr b) {
  if (Graph::as_constant(condition)) return is_constant(condition, 1) ? a : b;
  if (Graph::same(a, b)) return a;
  if (graph.node(condition).op == Op::Not) return where(graph.operand(condition, 0), b, a);
  if (a.type() != Type::Bool) return std::nullopt;
  if (Graph::as_constant(a)) return is_constant(a, 1) ? condition | b : ~condition & b;
  if (Graph::as_constant(b)) return is_constant(b, 1) ? ~condition | a : condition & a;
  return std::nullopt;
}

}  // namespace

std::optional<Expr> simplify(Graph& graph, const Node& node, std::span<const Expr> operands) {
  if (node.op == Op::Select) return simplify_select(graph, operands[0], operands[1], operands[2]);
  if (operands.size() == 2) return simplify_binary(node.op, operands[0], operands[1]);
  if (operands.size() == 1) return simplify_unary(graph, node.op, operands[0]);
  return std::nullopt;
}

}  // namespace tilewright::expr
