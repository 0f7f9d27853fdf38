#include "expr/interval.h"

#include <algorithm>
#include <limits>

namespace tilewright::expr {
namespace {

// Two integers within this magnitude can be added without overflow.
constexpr int64_t kSafe = int64_t{1} << 61;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Interval choose(Expr condition, const Interval& a, const Interval& b) {
  return {where(condition, a.low, b.low), where(condition, a.high, b.high)};
}

Interval only_if(Expr condition, const Interval& x) { return choose(condition, x, Interval::everything(x.low.type())); }

Interval hull(const Interval& a, const Interval& b) { return {min(a.low, b.low), max(a.high, b.high)}; }

/// False where arithmetic on the interval could overflow, or could make a NaN that its ends would not show.
Expr is_tame(const Interval& x) {
  if (is_real(x.low.type())) return (x.low > -kInfinity) & (x.high < kInfinity);
  return (x.low > -kSafe) & (x.high < kSafe);
}

Expr excludes_zero(const Interval& x) { return (x.low > 0) | (x.high < 0); }
Expr magnitude(const Interval& x) { return max(abs(to_float(x.low)), abs(to_float(x.high))); }

/// For an operation that is monotonic in each operand.
Interval corners(Op op, const Interval& a, const Interval& b) {
  const auto at = [&](Expr x, Expr y) { return Interval::point(Graph::apply(op, x.type(), {x, y})); };
  return hull(hull(at(a.low, b.low), at(a.low, b.high)), hull(at(a.high, b.low), at(a.high, b.high)));
}

/// The divisor where it cannot be zero, and 1 elsewhere.
Interval usable_divisor(const Interval& b) { return choose(excludes_zero(b), b, Interval::point(1)); }

Interval bound_unary(const Node& node, const Interval& x) {
  const auto at = [&](Expr end) { return Graph::apply(node.op, node.type, {end}); };
  const bool real = is_real(x.low.type());
  if (is_wrap(node.op)) {
    const auto [low, high] = get_wrap_range(node.op);
    return choose((x.low >= low) & (x.high <= high), x, {low, high});
  }
  switch (node.op) {
    case Op::ToInt: return only_if(real ? x.low <= x.high : true, {at(x.low), at(x.high)});
    case Op::ToFloat:
    case Op::ToDouble:
    case Op::RoundToFloat16:
    case Op::RoundToBFloat16:
    case Op::RoundToFloat32:
    case Op::Floor:
    case Op::Round:
    case Op::Sqrt: return {at(x.low), at(x.high)};
    case Op::Not: return {~x.high, ~x.low};
    case Op::Neg: return only_if(real ? true : is_tame(x), {-x.high, -x.low});
    case Op::Abs: return only_if(real ? true : is_tame(x), {max(max(x.low, -x.high), 0), max(-x.low, x.high)});
    // Approximations of the other functions need not be monotonic in their last bit.
    default: return Interval::everything(node.type);
  }
}

Interval bound_comparison(Op op, const Interval& a, const Interval& b) {
  // Stated so that a NaN end decides nothing.
  const Expr known = is_real(a.low.type()) ? (a.low <= a.high) & (b.low <= b.high) : true;
  const auto decided = [&](Expr always, Expr never) { return Interval{known & always, ~(known & never)}; };
  if (op == Op::Less) return decided(a.high < b.low, b.high <= a.low);
  if (op == Op::LessEqual) return decided(a.high <= b.low, b.high < a.low);
  return decided((a.high <= b.low) & (b.high <= a.low), (a.high < b.low) | (b.high < a.low));
}

Interval bound_logic(Op op, const Interval& a, const Interval& b) {
  if (op == Op::And) return {a.low & b.low, a.high & b.high};
  if (op == Op::Or) return {a.low | b.low, a.high | b.high};
  return {(a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low)};
}

Interval bound_bits(Op op, const Interval& a, const Interval& b) {
  // Neither operand, nor so the result, has a significant bit above those of `reach`.
  const Expr reach = max(max(a.high, ~a.low), max(b.high, ~b.low));
  const Expr natural = (a.low >= 0) & (b.low >= 0);
  Interval result = only_if(reach < kSafe, {where(natural, 0, ~(reach + reach)), reach + reach});
  if (op == Op::And) result = choose(a.low >= 0, {0, a.high}, choose(b.low >= 0, {0, b.high}, result));
  const Expr single = (a.low == a.high) & (b.low == b.high);
  return choose(single, Interval::point(Graph::apply(op, Type::Int, {a.low, b.low})), result);
}

Interval bound_modulo(const Interval& a, const Interval& b) {
  const Interval any = {min(min(b.low, 0) + 1, 0), max(max(b.high, 0) - 1, 0)};
  const Expr divisor = usable_divisor(b).low;
  const Expr one_period =
      is_tame(a) & excludes_zero(b) & (b.low == b.high) & (floor_div(a.low, divisor) == floor_div(a.high, divisor));
  return choose(one_period, {a.low % divisor, a.high % divisor}, any);
}

Interval bound_binary(Op op, const Interval& a, const Interval& b) {
  const Type type = a.low.type();
  const Expr tame = is_tame(a) & is_tame(b);
  const auto is_count = [&] { return (b.low >= 0) & (b.high < 64); };
  switch (op) {
    case Op::Add: return only_if(tame, {a.low + b.low, a.high + b.high});
    case Op::Sub: return only_if(tame, {a.low - b.high, a.high - b.low});
    case Op::Mul: return only_if(is_real(type) ? tame : magnitude(a) * magnitude(b) < 0x1p61, corners(op, a, b));
    case Op::Div: return only_if(tame & excludes_zero(b), corners(op, a, b));
    case Op::FloorDiv: {
      const Expr reach = max(-a.low, a.high);
      return only_if(is_tame(a), choose(excludes_zero(b), corners(op, a, usable_divisor(b)), {-reach, reach}));
    }
    case Op::Mod: return bound_modulo(a, b);
    case Op::Fmod: {
      const Expr limit = max(-b.low, b.high);
      return only_if(tame & excludes_zero(b), {max(min(a.low, 0), -limit), min(max(a.high, 0), limit)});
    }
    case Op::Min: return {min(a.low, b.low), min(a.high, b.high)};
    case Op::Max: return {max(a.low, b.low), max(a.high, b.high)};
    case Op::And:
    case Op::Or:
    case Op::Xor: return type == Type::Bool ? bound_logic(op, a, b) : bound_bits(op, a, b);
    case Op::ShiftLeft: return only_if(is_count() & (magnitude(a) * exp2(b.high) < 0x1p61), corners(op, a, b));
    case Op::ShiftRight: return choose(is_count(), corners(op, a, b), hull(a, {-1, 0}));
    case Op::WrapIndex:
      return choose((b.low == b.high) & ((a.low >= 0) | (a.high < 0)), corners(op, a, b), {0, max(b.high - 1, 0)});
    case Op::Equal:
    case Op::Less:
    case Op::LessEqual: return bound_comparison(op, a, b);
    default: return Interval::everything(type);
  }
}

}  // namespace

Interval Interval::everything(Type type) {
  if (type == Type::Bool) return {false, true};
  if (type == Type::Int) return {std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max()};
  const Expr unknown = std::numeric_limits<double>::quiet_NaN();
  return type == Type::Double ? Interval{to_double(unknown), to_double(unknown)} : Interval{unknown, unknown};
}

std::vector<Interval> bound(Graph& graph, const Program& program, const IntervalSource& source) {
  std::vector<Interval> intervals;
  intervals.reserve(program.nodes.size());
  for (const Node& node : program.nodes) {
    std::array<Interval, 3> in = {Interval::point(0), Interval::point(0), Interval::point(0)};
    for (int k = 0; k < arity(node.op); ++k) {
      // Ends that stayed literals would be combined in fp64, and so round differently from the values.
      const Interval& x = intervals[node.operands[k]];
      in[k] = {graph.adopt(x.low), graph.adopt(x.high), x.is_point};
    }
    const auto& [a, b, c] = in;
    const std::array lows = {a.low, b.low, c.low};
    if (node.op == Op::Input || node.op == Op::RowTerm || node.op == Op::ColumnTerm || node.op == Op::Load) {
      intervals.push_back(source(node, a));
    } else if (std::all_of(in.begin(), in.end(), [](const Interval& x) { return x.is_point; })) {
      intervals.push_back(Interval::point(graph.add(node, std::span(lows).first(arity(node.op)))));
    } else if (node.op == Op::Select) {
      intervals.push_back(choose(a.low, b, choose(a.high, hull(b, c), c)));
    } else {
      intervals.push_back(arity(node.op) == 1 ? bound_unary(node, a) : bound_binary(node.op, a, b));
    }
  }
  return intervals;
}

}  // namespace tilewright::expr
