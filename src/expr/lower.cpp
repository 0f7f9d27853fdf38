#include "expr/lower.h"

#include <algorithm>

#include "core/fork_safety.h"
#include "expr/definition.h"
#include "expr/differentiate.h"
#include "expr/faults.h"
#include "expr/rearrange.h"

namespace tilewright::expr {
namespace {

Expr size_of(Graph& graph, const Node& subscript) {
  return graph.leaf(Op::Size, Type::Int, subscript.slot, subscript.dim);
}

Expr wrapped(Graph& graph, const Node& subscript, Expr index) {
  return Graph::apply(Op::WrapIndex, Type::Int, {index, size_of(graph, subscript)});
}

Expr contiguous_offset(Graph& graph, const Program& function, const std::vector<Expr>& values, const Node& load) {
  Expr offset = 0;
  Expr stride = 1;
  for (const Node* step = &function.nodes[load.operands[0]]; step->op == Op::Subscript;
       step = &function.nodes[step->operands[0]]) {
    offset = offset + wrapped(graph, *step, values[step->operands[1]]) * stride;
    stride = stride * size_of(graph, *step);
  }
  return offset;
}

Program with_purpose(const Program& function, Purpose purpose, std::span<const int> wanted_captures) {
  Graph graph;
  const std::vector<Expr> values = graph.import(function);
  std::vector<Expr> outputs;
  if (purpose != Purpose::CaptureGradients) outputs.push_back(values[function.outputs[0]]);
  if (purpose == Purpose::CheckedValue) outputs.push_back(find_fault(graph, function, values));
  if (purpose == Purpose::Derivative) {
    const auto& nodes = function.nodes;
    const auto score = std::find_if(nodes.begin(), nodes.end(), [](const Node& node) { return node.is(Input::Score); });
    outputs.push_back(score == nodes.end() ? 0.0
                                           : differentiate(function, values, static_cast<int>(score - nodes.begin())));
  }
  for (const int load : differentiated_loads(function, wanted_captures)) {
    // Hidden pairs have no upstream gradient, and their derivative may be NaN.
    const Expr upstream = graph.input(Input::Upstream);
    const Expr slope = differentiate(function, values, load);
    outputs.push_back(is_constant(slope, 1) ? upstream : where(upstream == 0, 0.0, upstream * slope));
    outputs.push_back(contiguous_offset(graph, function, values, function.nodes[load]));
  }
  return graph.finish(outputs);
}

Program expand(const Program& program) {
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int, const Node& node, std::span<const Expr> operands) {
    if (node.is(Input::Score)) return graph.input(Input::Score) * graph.input(Input::Scale);
    if (node.op != Op::Subscript) return graph.add(node, operands);
    return operands[0] + wrapped(graph, node, operands[1]) * graph.leaf(Op::Stride, Type::Int, node.slot, node.dim);
  });
  return graph.finish(outputs_of(program, values));
}

}  // namespace

Program remove_32_bit_narrowing(const Program& program) {
  const auto is_removed = [](const Node& node) { return node.op == Op::WrapToInt32 || node.op == Op::RoundToFloat32; };
  if (std::ranges::none_of(program.nodes, is_removed)) return program;
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int, const Node& node, std::span<const Expr> operands) {
    return is_removed(node) ? operands[0] : graph.add(node, operands);
  });
  return graph.finish(outputs_of(program, values));
}

const Function& score_change(const Function& score, double scale) {
  if (score || (scale > 1e-30 && scale < 1e30)) return score;
  return initialize_once([] { return make_score([](Expr x, Expr, Expr, Expr, Expr) { return x; }); });
}

const RangeAnalysis& ranges_of(const Function& function, Heads heads) {
  return function.definition->derived<RangeAnalysis>({static_cast<int>(heads)}, [&] {
    return RangeAnalysis(lower(function.definition->program(), Purpose::CheckedValue, heads));
  });
}

std::vector<int> differentiated_loads(const Program& function, std::span<const int> wanted_captures) {
  std::vector<int> loads;
  for (int n = 0; n < std::ssize(function.nodes); ++n) {
    const Node& node = function.nodes[n];
    if (node.op == Op::Load && std::count(wanted_captures.begin(), wanted_captures.end(), node.slot) > 0) {
      loads.push_back(n);
    }
  }
  return loads;
}

Program lower(const Program& function, Purpose purpose, Heads heads, std::span<const int> wanted_captures) {
  return relax(regroup(expand(with_purpose(function, purpose, wanted_captures)), heads), heads);
}

}  // namespace tilewright::expr
