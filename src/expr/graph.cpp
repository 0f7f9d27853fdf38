#include "expr/graph.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "expr/simplify.h"

namespace tilewright::expr {
namespace {

bool commutes(Op op) {
  return op == Op::Add || op == Op::Mul || op == Op::And || op == Op::Or || op == Op::Xor || op == Op::Equal;
}

}  // namespace

size_t Graph::Hash::operator()(const Node& node) const {
  auto hash = static_cast<uint64_t>(node.bits);
  for (const int part :
       {static_cast<int>(node.op) << 8 | node.dim, node.slot, node.operands[0], node.operands[1], node.operands[2]}) {
    hash = (hash ^ hash >> 32 ^ static_cast<uint32_t>(part)) * 0x9E3779B97F4A7C15;
  }
  return hash;
}

std::optional<Node> Graph::as_constant(Expr x) {
  if (x.graph_ == nullptr) {
    return Node{.type = x.type_, .bits = is_real(x.type_) ? std::bit_cast<int64_t>(x.real_) : x.integer_};
  }
  const Node& node = x.graph_->nodes_[x.node_];
  return node.op == Op::Constant ? std::optional(node) : std::nullopt;
}

bool is_constant(Expr x, int value) {
  const std::optional<Node> node = Graph::as_constant(x);
  return node && (is_real(node->type) ? node->real() == value : node->bits == value);
}

bool Graph::same(Expr a, Expr b) {
  if (a.graph_ != nullptr && b.graph_ != nullptr) return a.graph_ == b.graph_ && a.node_ == b.node_;
  return as_constant(a) == as_constant(b);
}

Expr Graph::literal(const Node& constant) {
  if (is_real(constant.type)) {
    Expr value = constant.real();
    value.type_ = constant.type;
    return value;
  }
  return constant.type == Type::Int ? Expr(constant.bits) : Expr(constant.bits != 0);
}

std::optional<Expr> Graph::fold(const Node& node, std::span<const Expr> operands, Precision precision) {
  if (operands.empty() || node.op == Op::Load || node.op == Op::Subscript) return std::nullopt;
  std::array<Value, 3> values{};
  for (size_t k = 0; k < operands.size(); ++k) {
    const std::optional<Node> constant = as_constant(operands[k]);
    if (!constant) return std::nullopt;
    values[k] = constant->type == Type::Float ? rounded(constant->real(), precision) : Value{constant->bits};
  }
  // A zero divisor stays in the program, where the fault pass finds it.
  if ((node.op == Op::FloorDiv || node.op == Op::Mod) && values[1].bits == 0) return std::nullopt;
  return literal({.type = node.type, .bits = evaluate(node.op, operands.back().type(), values, precision).bits});
}

Expr Graph::apply(Op op, Type type, std::initializer_list<Expr> operands) {
  const Node node{.op = op, .type = type};
  for (const Expr& operand : operands) {
    if (operand.graph_ != nullptr) return operand.graph_->add(node, operands);
  }
  const std::optional<Expr> folded = fold(node, operands, Precision::Double);
  if (!folded) fail("expression: integer division by zero");
  return *folded;
}

Expr Graph::add(Node node, std::span<const Expr> operands) {
  if (const std::optional<Expr> folded = fold(node, operands, Precision::Double)) {
    // A program runs in either precision, and its bounds must round as its values do.
    const Expr narrowed = node.type == Type::Float ? rounded(folded->real_, Precision::Single).real() : *folded;
    if (same(narrowed, *fold(node, operands, Precision::Single))) return adopt(*folded);
  }
  if (const std::optional<Expr> simpler = simplify(*this, node, operands)) return adopt(*simpler);
  node.operands.fill(-1);
  for (size_t k = 0; k < operands.size(); ++k) node.operands[k] = id(operands[k]);
  if (commutes(node.op) && node.operands[0] > node.operands[1]) std::swap(node.operands[0], node.operands[1]);
  return at(intern(node));
}

Expr Graph::load(int capture, Type type, std::span<const Expr> indices) {
  Expr offset = 0;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    require(indices[dim].type() == Type::Int, "expression: index ", dim, " of a captured tensor is not an integer");
    const Node subscript{.op = Op::Subscript, .type = Type::Int, .dim = static_cast<uint8_t>(dim), .slot = capture};
    offset = add(subscript, std::array{offset, indices[dim]});
  }
  return add({.op = Op::Load, .type = type, .slot = capture}, std::array{offset});
}

int Graph::id(Expr x) {
  if (x.graph_ == this) return x.node_;
  require(x.graph_ == nullptr, "expression: a value of one function was used in another");
  return intern(as_constant(x).value_or(Node{}));
}

int Graph::intern(const Node& node) {
  const auto [entry, added] = ids_.try_emplace(node, static_cast<int>(nodes_.size()));
  if (added) nodes_.push_back(node);
  require(nodes_.size() <= kMaxNodes, "expression: the function is too large to analyse");
  return entry->second;
}

Program Graph::finish(std::span<const Expr> outputs) {
  Program program;
  for (const Expr& output : outputs) program.outputs.push_back(id(output));
  std::vector<bool> live(nodes_.size());
  for (const int output : program.outputs) live[output] = true;
  for (size_t n = nodes_.size(); n-- > 0;) {
    for (int k = 0; live[n] && k < arity(nodes_[n].op); ++k) live[nodes_[n].operands[k]] = true;
  }
  std::vector<int32_t> position(nodes_.size());
  for (size_t n = 0; n < nodes_.size(); ++n) {
    if (!live[n]) continue;
    position[n] = static_cast<int32_t>(program.nodes.size());
    Node& node = program.nodes.emplace_back(nodes_[n]);
    for (int k = 0; k < arity(node.op); ++k) node.operands[k] = position[node.operands[k]];
  }
  for (int32_t& output : program.outputs) output = position[output];
  return program;
}

std::vector<Expr> Graph::import(const Program& program, const Rewriter& rewrite) {
  std::vector<Expr> values;
  values.reserve(program.nodes.size());
  for (const Node& node : program.nodes) {
    std::array<Expr, 3> all = {0, 0, 0};
    for (int k = 0; k < arity(node.op); ++k) all[k] = values[node.operands[k]];
    const std::span<const Expr> operands(all.data(), arity(node.op));
    values.push_back(adopt(rewrite ? rewrite(static_cast<int>(values.size()), node, operands) : add(node, operands)));
  }
  return values;
}

}  // namespace tilewright::expr
