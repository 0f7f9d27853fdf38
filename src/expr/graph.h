#pragma once

#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "expr/evaluate.h"

namespace tilewright::expr {

/// A program under construction. Nodes are simplified and shared as they are added.
class Graph {
 public:
  /// Bounds the time and memory of every pass. It is far above what a function within the size limit needs.
  static constexpr size_t kMaxNodes = size_t{1} << 20;

  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Adds `node` with these operands, whose types the caller has already promoted.
  Expr add(Node node, std::span<const Expr> operands = {});
  Expr input(Input input) { return add({.op = Op::Input, .type = type_of(input), .slot = static_cast<int>(input)}); }
  Expr leaf(Op op, Type type, int slot, int dim = 0) {
    return add({.op = op, .type = type, .dim = static_cast<uint8_t>(dim), .slot = slot});
  }
  Expr load(int capture, Type type, std::span<const Expr> indices);
  /// The same value as a node of this graph, even if it was a literal.
  Expr adopt(Expr x) { return at(id(x)); }

  /// Adds to whichever graph holds an operand. Literals alone give a literal, computed in fp64.
  static Expr apply(Op op, Type type, std::initializer_list<Expr> operands);
  /// The node of a literal or a constant.
  static std::optional<Node> as_constant(Expr x);
  static bool same(Expr a, Expr b);

  Node node(Expr x) { return nodes_[id(x)]; }
  Expr operand(Expr x, int index) { return at(node(x).operands[index]); }

  /// What the outputs need, and nothing else.
  Program finish(std::span<const Expr> outputs);

  /// Sees a node's position, the node, and its operands' replacements. Returns the node's replacement.
  using Rewriter = std::function<Expr(int, const Node&, std::span<const Expr>)>;
  /// Copies a program in, through `rewrite` if there is one. Returns the value of each node.
  std::vector<Expr> import(const Program& program, const Rewriter& rewrite = {});

 private:
  struct Hash {
    size_t operator()(const Node& node) const;
  };

  static Expr literal(const Node& constant);
  static std::optional<Expr> fold(const Node& node, std::span<const Expr> operands, Precision precision);
  int id(Expr x);
  int intern(const Node& node);
  Expr at(int id) { return {this, id, nodes_[id].type}; }

  std::vector<Node> nodes_;
  std::unordered_map<Node, int, Hash> ids_;
};

/// The entries of `values` that stand for the program's outputs.
template <class T>
std::vector<T> outputs_of(const Program& program, const std::vector<T>& values) {
  std::vector<T> outputs;
  outputs.reserve(program.outputs.size());
  for (const int output : program.outputs) outputs.push_back(values[output]);
  return outputs;
}

/// Whether `x` is a constant with this value.
bool is_constant(Expr x, int value);

}  // namespace tilewright::expr
