#include "support/operations.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace tilewright::test {
namespace {

using Int = int64_t;
/// Holds the exact result of any sum, product or quotient. Narrowing it wraps.
using Wide = __int128;

constexpr Typing kAny = {Type::Bool, Type::Float};
constexpr Typing kNumbers = {Type::Int, Type::Float};
constexpr Typing kFloats = {Type::Float, Type::Float};
constexpr Typing kBits = {Type::Bool, Type::Int};
constexpr Typing kInts = {Type::Int, Type::Int};
constexpr Typing kOrder = {Type::Int, Type::Float, true};

Int remainder_of(Int a, Int b) { return static_cast<Int>((Wide{a} % b + b) % b); }

Int power(Int base, Int exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? power(base, exponent & 1) : 0;
  if (exponent == 0) return 1;
  const Wide root = power(base, exponent / 2);
  return static_cast<Int>(Wide{static_cast<Int>(root * root)} * (exponent % 2 == 0 ? 1 : base));
}

Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }
Real either_nan(Real a, Real b, Real otherwise) { return std::isnan(a) || std::isnan(b) ? NAN : otherwise; }

Real tanh_gelu(Real x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi_v<Real>) * (x + 0.044715L * x * x * x)));
}

#define ON_INTS(result) []([[maybe_unused]] Int a, [[maybe_unused]] Int b) { return static_cast<Int>(result); }
#define ON_REALS(result) []([[maybe_unused]] Real a, [[maybe_unused]] Real b) { return static_cast<Real>(result); }
#define ON_BOTH(result) ON_INTS(result), ON_REALS(result)
#define APPROXIMATE(result) kFloats, nullptr, ON_REALS(result), true

}  // namespace

Type Operation::working_type(std::span<const Type> operands) const {
  return std::max(typing.lowest, *std::max_element(operands.begin(), operands.end()));
}

std::span<const Operation> operations() {
  static const std::vector<Operation> table = {
      {"neg", 1, kNumbers, ON_INTS(-Wide{a}), ON_REALS(-a)},
      {"abs", 1, kAny, ON_INTS(a < 0 ? -Wide{a} : a), ON_REALS(std::abs(a))},
      {"sign", 1, kNumbers, ON_BOTH(a > 0 ? 1 : (a < 0 ? -1 : 0))},
      {"relu", 1, kNumbers, ON_BOTH(a < 0 ? 0 : a)},
      {"not", 1, kBits, ON_INTS(~a), nullptr},
      {"floor", 1, kAny, ON_INTS(a), ON_REALS(std::floor(a))},
      {"ceil", 1, kAny, ON_INTS(a), ON_REALS(std::ceil(a))},
      {"trunc", 1, kAny, ON_INTS(a), ON_REALS(std::trunc(a))},
      {"round", 1, kAny, ON_INTS(a), ON_REALS(std::rint(a))},
      {"sqrt", 1, kFloats, nullptr, ON_REALS(std::sqrt(a))},
      {"reciprocal", 1, kFloats, nullptr, ON_REALS(1 / a)},
      {"rsqrt", 1, APPROXIMATE(1 / std::sqrt(a))},
      {"exp", 1, APPROXIMATE(std::exp(a))},
      {"exp2", 1, APPROXIMATE(std::exp2(a))},
      {"expm1", 1, APPROXIMATE(std::expm1(a))},
      {"log", 1, APPROXIMATE(std::log(a))},
      {"log2", 1, APPROXIMATE(std::log2(a))},
      {"log1p", 1, APPROXIMATE(std::log1p(a))},
      {"sin", 1, APPROXIMATE(std::sin(a))},
      {"cos", 1, APPROXIMATE(std::cos(a))},
      {"tanh", 1, APPROXIMATE(std::tanh(a))},
      {"erf", 1, APPROXIMATE(std::erf(a))},
      {"sigmoid", 1, APPROXIMATE(logistic(a))},
      {"silu", 1, APPROXIMATE(logistic(a) * a)},
      {"softplus", 1, APPROXIMATE(a > 20 ? a : std::log1p(std::exp(a)))},
      {"gelu", 1, APPROXIMATE(a / 2 * std::erfc(-a / std::numbers::sqrt2_v<Real>))},
      {"gelu_tanh", 1, APPROXIMATE(tanh_gelu(a))},
      {"add", 2, kAny, ON_INTS(Wide{a} + b), ON_REALS(a + b)},
      {"sub", 2, kNumbers, ON_INTS(Wide{a} - b), ON_REALS(a - b)},
      {"mul", 2, kAny, ON_INTS(Wide{a} * b), ON_REALS(b * a)},
      {"div", 2, kFloats, nullptr, ON_REALS(a / b)},
      {"floor_div", 2, kNumbers, ON_INTS((Wide{a} - remainder_of(a, b)) / b), nullptr},
      {"trunc_div", 2, kNumbers, ON_INTS(Wide{a} / b), nullptr},
      {"mod", 2, kNumbers, remainder_of, nullptr},
      {"fmod", 2, kNumbers, ON_INTS(Wide{a} % b), nullptr},
      {"pow", 2, kNumbers, power, ON_REALS(std::pow(a, b)), true},
      {"min", 2, kAny, ON_INTS(std::min(a, b)), ON_REALS(either_nan(a, b, std::min(a, b)))},
      {"max", 2, kAny, ON_INTS(std::max(a, b)), ON_REALS(either_nan(a, b, std::max(a, b)))},
      {"eq", 2, kOrder, ON_BOTH(a == b)},
      {"ne", 2, kOrder, ON_BOTH(a != b)},
      {"lt", 2, kOrder, ON_BOTH(a < b)},
      {"le", 2, kOrder, ON_BOTH(a <= b)},
      {"gt", 2, kOrder, ON_BOTH(a > b)},
      {"ge", 2, kOrder, ON_BOTH(a >= b)},
      {"and", 2, kBits, ON_INTS(b & a), nullptr},
      {"or", 2, kBits, ON_INTS(a | b), nullptr},
      {"xor", 2, kBits, ON_INTS(a ^ b), nullptr},
      {"shl", 2, kInts, ON_INTS(b < 0 || b > 63 ? 0 : Wide{a} * (Wide{1} << b)), nullptr},
      {"shr", 2, kInts, ON_INTS(Wide{a} >> (b < 0 || b > 63 ? 64 : b)), nullptr},
  };
  return table;
}

const Operation* find_operation(std::string_view name) {
  for (const Operation& operation : operations()) {
    if (operation.name == name) return &operation;
  }
  return nullptr;
}

}  // namespace tilewright::test
