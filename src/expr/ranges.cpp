#include "expr/ranges.h"

#include <algorithm>
#include <limits>

#include "core/scalar.h"
#include "expr/interval.h"

namespace tilewright::expr {

constexpr int64_t kOrdinarySize = 1 << 24;

IntRange range_of(DType dtype) {
  return visit_integral(
      dtype, []<class T>(T) { return IntRange{std::numeric_limits<T>::min(), std::numeric_limits<T>::max()}; });
}

// In `bounds_`, RowTerm 2k and 2k + 1 are the ends of input k, and ColumnTerm 2k and 2k + 1 those of capture k.
RangeAnalysis::RangeAnalysis(const Program& program) {
  Graph graph;
  const std::vector<Interval> intervals = bound(graph, program, [&](const Node& node, const Interval&) {
    if (node.type != Type::Int) return Interval::everything(node.type);
    const Op ends = node.op == Op::Load ? Op::ColumnTerm : Op::RowTerm;
    return Interval{graph.leaf(ends, Type::Int, 2 * node.slot), graph.leaf(ends, Type::Int, 2 * node.slot + 1)};
  });
  std::vector<bool> only_compared;
  for (const Node& node : program.nodes) {
    only_compared.push_back(node.op == Op::Load);
    if (node.op == Op::Equal || node.op == Op::Less || node.op == Op::LessEqual) continue;
    for (int k = 0; k < arity(node.op); ++k) only_compared[node.operands[k]] = false;
  }
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  Expr compared_loads_fit = true;
  Expr lowest = 0;
  Expr highest = 0;
  Expr numbers = true;
  for (size_t n = 0; n < intervals.size(); ++n) {
    const Node& node = program.nodes[n];
    if (node.type != Type::Int) continue;
    if (only_compared[n]) {
      compared_loads_fit = compared_loads_fit & (intervals[n].low >= -kLimit) & (intervals[n].high <= kLimit);
      continue;
    }
    lowest = min(lowest, intervals[n].low);
    highest = max(highest, intervals[n].high);
    // A NaN gives 0, which would fit, but the hardware's conversion to int32 gives something else.
    if (node.op == Op::ToInt) numbers = numbers & (intervals[node.operands[0]].low <= intervals[node.operands[0]].high);
  }
  const Interval& last = intervals[program.outputs.back()];
  const Expr narrow = numbers & (lowest >= -kLimit) & (highest <= kLimit);
  bounds_ =
      graph.finish(std::array{narrow & compared_loads_fit, narrow, last.high.type() == Type::Bool ? last.high : true});

  const auto& nodes = program.nodes;
  if (std::none_of(nodes.begin(), nodes.end(), [](const Node& node) {
        return node.op == Op::Parameter || node.op == Op::Load || node.op == Op::Size || node.op == Op::Stride ||
               node.op == Op::ToInt || is_real(node.type);
      })) {
    Domain ordinary;
    ordinary.inputs.fill({0, kOrdinarySize});
    const Result result = run({}, ordinary);
    plain_ = result.fits_int32 && !result.last_may_hold;
  }
}

RangeAnalysis::Result RangeAnalysis::run(const Parameters& parameters, const Domain& domain) const {
  const auto is_ordinary = [](const IntRange& range) { return range.low >= 0 && range.high <= kOrdinarySize; };
  if (plain_ && std::all_of(domain.inputs.begin(), domain.inputs.end(), is_ordinary)) return {true, true, false};
  int scanned = -1;
  IntRange elements;
  const auto read_end = [&](const Node& node) {
    const int index = node.slot / 2;
    if (node.op == Op::ColumnTerm && index != scanned) {
      elements = domain.elements(parameters.captures[index]);
      scanned = index;
    }
    const IntRange& range = node.op == Op::ColumnTerm ? elements : domain.inputs[index];
    return Value{node.slot % 2 == 0 ? range.low : range.high};
  };
  const std::vector<Value> values = evaluate(bounds_, parameters, read_end, domain.precision);
  const auto holds = [&](int output) { return values[bounds_.outputs[output]].bits != 0; };
  return {holds(0), holds(1), holds(2)};
}

}  // namespace tilewright::expr
