#include "expr/gate.h"

#include <algorithm>

#include "core/error.h"
#include "expr/differentiate.h"
#include "expr/ranges.h"
#include "expr/rearrange.h"

namespace tilewright::expr {
namespace {

/// A derivative needs the bare sigmoid, so the value is made from that one too.
Program with_bare_sigmoids(const Program& program) {
  Graph graph;
  const std::vector<Expr> values = graph.import(program, [&](int, const Node& node, std::span<const Expr> operands) {
    return node.op == Op::Logistic ? operands[0] * sigmoid(operands[1]) : graph.add(node, operands);
  });
  return graph.finish(outputs_of(program, values));
}

Program with_slopes(const Program& program) {
  Graph graph;
  const std::vector<Expr> values = graph.import(program);
  std::vector<Expr> outputs = outputs_of(program, values);
  for (const Input input : {kGateInput, kUpInput}) {
    const auto leaf = std::ranges::find_if(program.nodes, [&](const Node& node) { return node.is(input); });
    const auto variable = static_cast<int>(leaf - program.nodes.begin());
    outputs.push_back(leaf == program.nodes.end() ? 0.0 : differentiate(program, values, variable));
  }
  return graph.finish(outputs);
}

std::shared_ptr<const Definition> find_factor(const Definition& gate) {
  const Program& program = gate.program();
  const Node& product = program.output(0);
  for (int side = 0; product.op == Op::Mul && side < 2; ++side) {
    if (!program.nodes[product.operands[side]].is(kUpInput)) continue;
    Graph graph;
    auto factor = define(graph, graph.import(program)[product.operands[1 - side]], gate.signature(), Role::Gate);
    if (!factor->program().reads(kUpInput)) return factor;
  }
  return nullptr;
}

/// Integers arise only from casts, and those of bools are small.
bool needs_int64(const Program& program, size_t numbers) {
  const auto is_integer = [](const Node& node) { return node.type == Type::Int; };
  if (std::ranges::none_of(program.nodes, is_integer)) return false;
  // The answer is kept for all values of the numbers, and NaN stands for any.
  const Parameters unknown{.floats = std::vector(numbers, std::numeric_limits<double>::quiet_NaN())};
  return !RangeAnalysis(program).run(unknown, {}).fits_int32;
}

}  // namespace

void check_gate(std::string_view operation, const Function& gate) {
  require(gate && gate.definition->signature().is_gate, operation,
          ": gate is missing, or was built as a mask or score");
  const size_t numbers = gate.definition->signature().floats;
  require(gate.parameters.floats.size() == numbers && gate.parameters.ints.empty() && gate.parameters.captures.empty(),
          operation, ": gate takes ", numbers, " numbers, which is not what was given");
  require(numbers <= kMaxGateNumbers, operation, ": gate uses ", numbers, " numbers, and the limit is ",
          kMaxGateNumbers);
}

Function activation_factor(const Function& gate) {
  const Definition& whole = *gate.definition;
  return {whole.derived<std::shared_ptr<const Definition>>({}, [&] { return find_factor(whole); }), gate.parameters};
}

const LoweredGate& lower_gate(const Function& gate, GatePass pass) {
  const Definition& definition = *gate.definition;
  return definition.derived<LoweredGate>({static_cast<int>(pass)}, [&] {
    const Program& value = definition.program();
    const Program program = pass == GatePass::Value ? value : with_slopes(with_bare_sigmoids(value));
    return LoweredGate{fuse_multiply_adds(program, Heads::One), needs_int64(program, definition.signature().floats)};
  });
}

}  // namespace tilewright::expr
