// The primitive operations, with their type promotion.
#include <algorithm>

#include "core/error.h"
#include "expr/graph.h"

namespace tilewright {
namespace {

using expr::Graph;
using expr::Op;
using expr::Type;

Expr convert(Expr x, Type type) {
  if (is_real(type)) return type == Type::Double ? to_double(x) : to_float(x);
  return type == Type::Int ? to_int(x) : x;
}

Type common_type(Expr a, Expr b, Type at_least) { return std::max({a.type(), b.type(), at_least}); }

Expr arithmetic(Op op, Expr a, Expr b, Type at_least = Type::Int) {
  const Type type = common_type(a, b, at_least);
  return Graph::apply(op, type, {convert(a, type), convert(b, type)});
}

Expr comparison(Op op, Expr a, Expr b) {
  const Type type = common_type(a, b, Type::Int);
  return Graph::apply(op, Type::Bool, {convert(a, type), convert(b, type)});
}

Expr bitwise(Op op, Expr a, Expr b, Type at_least = Type::Bool) {
  require(!is_real(common_type(a, b, at_least)), "expression: bitwise operations take bools or integers");
  return arithmetic(op, a, b, at_least);
}

Expr apply_unary(Op op, Expr x, Type at_least) {
  const Type type = std::max(x.type(), at_least);
  return Graph::apply(op, type, {convert(x, type)});
}

Expr real_function(Op op, Expr x) { return apply_unary(op, x, Type::Float); }
Expr signed_function(Op op, Expr x) { return apply_unary(op, x, Type::Int); }

Expr convert_to_real(Op op, Type type, Expr x) {
  return x.type() == type ? x : Graph::apply(op, type, {x.type() == Type::Bool ? to_int(x) : x});
}

bool both_bool(Expr a, Expr b) { return common_type(a, b, Type::Bool) == Type::Bool; }
bool any_float(Expr a, Expr b) { return is_real(common_type(a, b, Type::Bool)); }

/// Whether flooring a quotient gives less than truncating it.
Expr floors_below(Expr a, Expr b) { return ((any_float(a, b) ? fmod(a, b) : a % b) != 0) & ((a < 0) ^ (b < 0)); }

/// The floor of the exact quotient, as in Python and PyTorch: 1.0 // 0.1 is 9, although 1.0 / 0.1 rounds to 10.
Expr floor_divide_reals(Expr a, Expr b) {
  const Expr quotient = (a - fmod(a, b)) / b - floors_below(a, b);
  const Expr whole = floor(quotient);
  return where(b == 0, floor(a / b), whole + (quotient - whole > 0.5));
}

Expr small_power(Expr base, int exponent) {
  Expr result = convert(1, base.type());
  for (; exponent > 0; exponent /= 2, base = base * base) {
    if (exponent % 2 != 0) result = result * base;
  }
  return result;
}

}  // namespace

Expr to_bool(Expr x) { return x.type() == Type::Bool ? x : x != 0; }
Expr to_int(Expr x) { return x.type() == Type::Int ? x : Graph::apply(Op::ToInt, Type::Int, {x}); }
Expr to_float(Expr x) { return convert_to_real(Op::ToFloat, Type::Float, x); }
Expr to_double(Expr x) { return convert_to_real(Op::ToDouble, Type::Double, x); }

Expr operator-(Expr x) { return signed_function(Op::Neg, x); }
Expr abs(Expr x) { return x.type() == Type::Bool ? x : signed_function(Op::Abs, x); }
Expr operator+(Expr a, Expr b) { return both_bool(a, b) ? a | b : arithmetic(Op::Add, a, b); }
Expr operator-(Expr a, Expr b) { return arithmetic(Op::Sub, a, b); }
Expr operator*(Expr a, Expr b) { return both_bool(a, b) ? a & b : arithmetic(Op::Mul, a, b); }
Expr operator/(Expr a, Expr b) { return arithmetic(Op::Div, a, b, Type::Float); }
Expr min(Expr a, Expr b) { return both_bool(a, b) ? a & b : arithmetic(Op::Min, a, b); }
Expr max(Expr a, Expr b) { return both_bool(a, b) ? a | b : arithmetic(Op::Max, a, b); }

Expr floor_div(Expr a, Expr b) { return any_float(a, b) ? floor_divide_reals(a, b) : arithmetic(Op::FloorDiv, a, b); }

Expr operator%(Expr a, Expr b) {
  return any_float(a, b) ? fmod(a, b) + where(floors_below(a, b), b, 0) : arithmetic(Op::Mod, a, b);
}

Expr trunc_div(Expr a, Expr b) { return any_float(a, b) ? trunc(a / b) : floor_div(a, b) + floors_below(a, b); }

Expr fmod(Expr a, Expr b) {
  return any_float(a, b) ? arithmetic(Op::Fmod, a, b) : a % b - where(floors_below(a, b), b, 0);
}

Expr pow(Expr base, Expr exponent) {
  constexpr int kLargestUnrolled = 8;
  const Type type = common_type(base, exponent, Type::Int);
  base = convert(base, type);
  for (int n = 0; n <= kLargestUnrolled; ++n) {
    if (expr::is_constant(exponent, n)) return small_power(base, n);
    if (is_real(type) && expr::is_constant(exponent, -n)) return 1.0 / small_power(base, n);
  }
  if (const auto constant = Graph::as_constant(exponent); constant && is_real(constant->type)) {
    if (constant->real() == 0.5) return sqrt(base);
    if (constant->real() == -0.5) return rsqrt(base);
  }
  return arithmetic(Op::Pow, base, exponent);
}

Expr operator==(Expr a, Expr b) { return both_bool(a, b) ? ~(a ^ b) : comparison(Op::Equal, a, b); }
Expr operator!=(Expr a, Expr b) { return ~(a == b); }
Expr operator<(Expr a, Expr b) { return comparison(Op::Less, a, b); }
Expr operator<=(Expr a, Expr b) { return comparison(Op::LessEqual, a, b); }
Expr operator>(Expr a, Expr b) { return b < a; }
Expr operator>=(Expr a, Expr b) { return b <= a; }

Expr operator~(Expr x) {
  require(!is_real(x.type()), "expression: ~ takes a bool or an integer");
  return Graph::apply(Op::Not, x.type(), {x});
}
Expr operator&(Expr a, Expr b) { return bitwise(Op::And, a, b); }
Expr operator|(Expr a, Expr b) { return bitwise(Op::Or, a, b); }
Expr operator^(Expr a, Expr b) { return bitwise(Op::Xor, a, b); }
Expr operator<<(Expr a, Expr bits) { return bitwise(Op::ShiftLeft, a, bits, Type::Int); }
Expr operator>>(Expr a, Expr bits) { return bitwise(Op::ShiftRight, a, bits, Type::Int); }
Expr operator!(Expr x) { return ~to_bool(x); }
Expr operator&&(Expr a, Expr b) { return to_bool(a) & to_bool(b); }
Expr operator||(Expr a, Expr b) { return to_bool(a) | to_bool(b); }

Expr where(Expr condition, Expr a, Expr b) {
  const Type type = common_type(a, b, Type::Bool);
  return Graph::apply(Op::Select, type, {to_bool(condition), convert(a, type), convert(b, type)});
}

Expr floor(Expr x) { return is_real(x.type()) ? real_function(Op::Floor, x) : x; }
Expr round(Expr x) { return is_real(x.type()) ? real_function(Op::Round, x) : x; }
Expr sqrt(Expr x) { return real_function(Op::Sqrt, x); }
Expr exp(Expr x) { return real_function(Op::Exp, x); }
Expr exp2(Expr x) { return real_function(Op::Exp2, x); }
Expr log(Expr x) { return real_function(Op::Log, x); }
Expr log2(Expr x) { return real_function(Op::Log2, x); }
Expr sin(Expr x) { return real_function(Op::Sin, x); }
Expr cos(Expr x) { return real_function(Op::Cos, x); }
Expr tanh(Expr x) { return real_function(Op::Tanh, x); }
Expr erf(Expr x) { return real_function(Op::Erf, x); }
Expr times_sigmoid(Expr factor, Expr x) { return arithmetic(Op::Logistic, factor, x, Type::Float); }

}  // namespace tilewright
