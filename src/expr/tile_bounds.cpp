#include "expr/tile_bounds.h"

#include "expr/interval.h"

namespace tilewright::expr {

namespace {

/// `source` gives the interval of an input or a term.
template <class Source>
Program verdicts(const Program& mask, const Source& source) {
  Graph graph;
  const std::vector<Interval> intervals = bound(graph, mask, [&](const Node& node, const Interval& offset) {
    if (node.op != Op::Load) return source(graph, node);
    if (offset.is_point) return Interval::point(graph.add(node, std::array{offset.low}));
    // Tables indexed by block, such as map[i // 128, j // 128], have one entry for the whole tile.
    const Expr single = offset.low == offset.high;
    const Expr entry = graph.add(node, std::array{where(single, offset.low, 0)});
    const Interval any = Interval::everything(node.type);
    return Interval{where(single, entry, any.low), where(single, entry, any.high)};
  });
  const std::vector<Interval> outputs = outputs_of(mask, intervals);
  const Expr may_fault = outputs.size() > 1 ? outputs[1].high : false;
  return graph.finish(std::array{outputs[0].high | may_fault, outputs[0].low & ~may_fault});
}

Interval ends_of(Graph& graph, Op kind, Type type, int term) {
  return {graph.leaf(kind, type, 2 * term), graph.leaf(kind, type, 2 * term + 1)};
}

}  // namespace

Program bound_tile(const Hoisted& mask) {
  return verdicts(mask.pairs, [&](Graph& graph, const Node& node) {
    const Interval ends = ends_of(graph, node.op, node.type, node.slot);
    return node.op == Op::RowTerm && mask.uniform[node.slot] ? Interval::point(ends.low) : ends;
  });
}

std::optional<Program> bound_tile_by_indices(const Program& mask, Heads heads) {
  const std::vector<Variation> varies = variations(mask, heads);
  for (size_t n = 0; n < mask.nodes.size(); ++n) {
    const Node& node = mask.nodes[n];
    const bool bitwise = node.type == Type::Int && (node.op == Op::And || node.op == Op::Or || node.op == Op::Xor);
    const bool loose = node.op == Op::Load || node.op == Op::Pow || is_real(node.type) || bitwise;
    if (loose && (varies[n] == kByRow || varies[n] == kByColumn)) return std::nullopt;
  }
  return verdicts(mask, [&](Graph& graph, const Node& node) {
    if (node.is(Input::Row)) return ends_of(graph, Op::RowTerm, Type::Int, 0);
    if (node.is(Input::Head) && heads == Heads::Mixed) return ends_of(graph, Op::RowTerm, Type::Int, 1);
    return node.is(Input::Column) ? ends_of(graph, Op::ColumnTerm, Type::Int, 0) : Interval::point(graph.add(node));
  });
}

}  // namespace tilewright::expr
