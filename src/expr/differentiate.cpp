// Forward mode. An infinite derivative does no harm in a branch that `where` does not take, nor after a constant one.
#include "expr/differentiate.h"

#include <numbers>
#include <optional>

namespace tilewright::expr {
namespace {

/// Where it is not `live`, the value does not depend on the variable. Unlike a zero, that survives a product with
/// infinity.
struct Tangent {
  Expr value = 0.0;
  Expr live = false;

  [[nodiscard]] bool never() const { return is_constant(live, 0); }
  [[nodiscard]] Expr or_zero() const { return where(live, value, 0.0); }
};

Tangent times(const Tangent& tangent, Expr factor) { return {tangent.value * factor, tangent.live}; }

Tangent combine(Op op, const Tangent& a, const Tangent& b) {
  if (b.never()) return a;
  if (a.never()) return op == Op::Add ? b : Tangent{-b.value, b.live};
  return {op == Op::Add ? a.or_zero() + b.or_zero() : a.or_zero() - b.or_zero(), a.live | b.live};
}

Tangent choose(Expr condition, const Tangent& a, const Tangent& b) {
  const Expr value = a.never() ? b.value : (b.never() ? a.value : where(condition, a.value, b.value));
  return {value, where(condition, a.live, b.live)};
}

/// The derivative of y = op(x).
std::optional<Expr> unary_slope(Op op, Expr x, Expr y) {
  using namespace std::numbers;
  switch (op) {
    case Op::Neg: return -1.0;
    case Op::Abs: return sign(x);
    case Op::Sqrt: return 0.5 / y;
    case Op::Exp: return y;
    case Op::Exp2: return y * ln2;
    case Op::Log: return 1.0 / x;
    case Op::Log2: return log2e / x;
    case Op::Sin: return cos(x);
    case Op::Cos: return -sin(x);
    case Op::Tanh: return 1.0 - y * y;
    case Op::Erf: return 2 * inv_sqrtpi * exp(-(x * x));
    default: return std::nullopt;
  }
}

Tangent binary_tangent(Op op, Expr a, Expr b, Expr y, const Tangent& da, const Tangent& db) {
  switch (op) {
    case Op::Add:
    case Op::Sub: return combine(op, da, db);
    case Op::Mul: return combine(Op::Add, times(da, b), times(db, a));
    case Op::Div: {
      const Tangent numerator = combine(Op::Sub, da, times(db, y));
      return {numerator.value / b, numerator.live};
    }
    case Op::Fmod: return combine(Op::Sub, da, times(db, trunc(a / b)));
    case Op::Pow:
      return combine(Op::Add, times(da, where(b == 0, 0.0, b * pow(a, b - 1.0))),
                     times(db, where(a == 0, 0.0, y * log(a))));
    case Op::Logistic: return combine(Op::Add, times(da, sigmoid(b)), times(db, y * (1.0 - sigmoid(b))));
    // A tie goes to the first operand, as in PyTorch's clamp.
    case Op::Min: return choose(a <= b, da, db);
    case Op::Max: return choose(a >= b, da, db);
    default: return {};
  }
}

}  // namespace

Expr differentiate(const Program& program, const std::vector<Expr>& values, int variable) {
  std::vector<Tangent> tangents(program.nodes.size());
  tangents[variable] = {1.0, true};
  for (size_t n = variable + 1; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    const auto [a, b, c] = node.operands;
    const auto varies = [&](int operand) { return operand >= 0 && !tangents[operand].never(); };
    if (!is_real(node.type) || !(varies(a) || varies(b) || varies(c))) continue;
    if (node.op == Op::Select) {
      tangents[n] = choose(values[a], tangents[b], tangents[c]);
    } else if (node.op == Op::ToFloat) {
      tangents[n] = {to_float(tangents[a].value), tangents[a].live};
    } else if (node.op == Op::ToDouble || is_narrowing_round(node.op)) {
      tangents[n] = tangents[a];
    } else if (arity(node.op) == 2) {
      tangents[n] = binary_tangent(node.op, values[a], values[b], values[n], tangents[a], tangents[b]);
    } else if (const std::optional<Expr> slope = unary_slope(node.op, values[a], values[n])) {
      tangents[n] = times(tangents[a], *slope);
    }
  }
  return to_float(tangents[program.outputs[0]].or_zero());
}

}  // namespace tilewright::expr
