// Functions stated in terms of the primitives, so that no backend needs a version of its own.
#include <numbers>

#include "expr/program.h"

namespace tilewright {

using expr::Type;

Expr sign(Expr x) {
  const Expr result = to_int(x > 0) - to_int(x < 0);
  if (x.type() == Type::Double) return to_double(result);
  return x.type() == Type::Float ? to_float(result) : result;
}

Expr ceil(Expr x) { return is_real(x.type()) ? -floor(-x) : x; }
Expr trunc(Expr x) { return is_real(x.type()) ? where(x < 0, ceil(x), floor(x)) : x; }
Expr rsqrt(Expr x) { return 1.0 / sqrt(x); }

Expr expm1(Expr x) {
  const Expr t = tanh(x * 0.5);
  return where(abs(x) < 0.5, 2.0 * t / (1.0 - t), exp(x) - 1.0);
}

Expr log1p(Expr x) {
  // The second term restores, to first order, what rounding 1 + x lost.
  const Expr sum = 1.0 + x;
  return log(sum) + where(abs(x) < 0.5, (x - (sum - 1.0)) / sum, 0.0);
}

Expr sigmoid(Expr x) { return times_sigmoid(1.0, x); }
Expr softplus(Expr x) { return where(x > 20.0, x, log1p(exp(x))); }
// A tie goes to the first operand, so the slope at 0 is 0.
Expr relu(Expr x) { return max(0, x); }
Expr silu(Expr x) { return times_sigmoid(x, x); }
Expr gelu(Expr x) { return 0.5 * x * (1.0 + erf(x * (std::numbers::sqrt2 / 2))); }

Expr gelu_tanh(Expr x) {
  // (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel where z is negative.
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return times_sigmoid(x, x * (kSlope + kSlope * 0.044715 * (x * x)));
}

}  // namespace tilewright
