#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "support/formats.h"

namespace tilewright::test {
namespace {

using expr::Input;
using Kind = Term::Kind;

/// A result with all the doubts of its operands.
Sample derived(const Sample& a, const Sample& b) {
  return {0, 0, a.known && b.known, a.may_fault || b.may_fault, a.scored || b.scored, a.singular || b.singular};
}

/// The least and the most that the library may hold, and a zero if one lies between. It does not keep a zero's sign.
std::vector<Real> ends(const Sample& x) {
  if (std::abs(x.value) <= x.slack) return {x.value - x.slack, -0.0L, 0.0L, x.value + x.slack};
  return x.slack > 0 ? std::vector{x.value - x.slack, x.value + x.slack} : std::vector{x.value};
}

class Evaluator {
 public:
  Evaluator(const Reference& reference, const Point& point)
      : reference_(reference), point_(point), terms_(reference.function.terms) {
    samples_.reserve(terms_.size());
    for (const Term& term : terms_) samples_.push_back(evaluate(term));
  }

  [[nodiscard]] Sample result() const { return samples_.back(); }

 private:
  /// Adds the error of rounding `x`, or that of an approximation whose terms have this size.
  [[nodiscard]] Sample rounded(Sample x, bool approximate = false, Real size = 0) const {
    if (!std::isfinite(x.value)) return x;
    const bool single = reference_.precision == Precision::Single;
    const Real epsilon = single ? 0x1p-23L : 0x1p-52L;
    const Real largest = single ? 0x1p127L : 0x1p1023L;
    const Real nearest = single ? static_cast<float>(x.value) : static_cast<double>(x.value);
    if (approximate || x.slack > 0 || nearest != x.value) {
      x.slack += (approximate ? 8 : 1) * epsilon * std::max(std::abs(x.value), size) + 4 / largest;
    }
    // Past the second limit, the ends of the slack no longer show what lies between them.
    x.known = x.known && std::abs(x.value) <= largest && x.slack <= 1e-3 * std::max<Real>(1, std::abs(x.value));
    return x;
  }

  [[nodiscard]] Sample on_reals(const Operation& operation, const Sample& a, const Sample& b) const {
    const std::string_view name = operation.name;
    Sample y = derived(a, b);
    y.value = operation.on_reals(a.value, b.value);
    for (const Real first : ends(a)) {
      for (const Real second : ends(b)) {
        const Real other = operation.on_reals(first, second);
        if (!same_value(other, y.value))
          y.slack = std::max<Real>(y.slack, std::fmin(2 * std::abs(other - y.value), kInf));
      }
    }
    if (operation.typing.compares) {
      const Real doubt = a.slack + b.slack;
      y.known = y.known && y.slack == 0 && !(doubt > 0 && std::abs(a.value - b.value) <= doubt);
      y.scored = y.singular = false;
      return y;
    }
    // A negative base needs a whole exponent. And 1/2 means a square root, as in PyTorch, which differs at -inf.
    const bool open_power = name == "pow" && a.value < 0 && (b.slack > 0 || std::isinf(a.value));
    const bool nan_or_one = name == "pow" && std::isnan(b.value) && std::abs(a.value - 1) <= a.slack;
    y.known = y.known && std::isfinite(y.slack) && !open_power && !nan_or_one;
    const bool tie = (name == "min" || name == "max") && a.value == b.value;
    const bool on_edge = tie || ((name == "sqrt" || name == "pow") && !(a.value > 0));
    y.singular =
        y.singular || (y.scored && (on_edge || !(std::abs(a.value) + std::abs(b.value) + std::abs(y.value) < 1e9)));
    if (name == "floor" || name == "ceil" || name == "trunc" || name == "round" || name == "sign") {
      // Finite differences take a staircase of many fine steps for a slope.
      y.singular = y.singular || (y.scored && std::abs(a.value) > 1e3);
      y.scored = false;
    }
    const bool rearranged =
        y.scored && (name == "add" || name == "sub" || name == "mul" || name == "div" || name == "reciprocal");
    // These functions cancel terms of about that size, as the usual formulas for them do.
    const Real size = name.starts_with("gelu") ? std::abs(a.value) : (name == "sin" || name == "cos" ? 0.125L : 0);
    return rounded(y, operation.approximate || rearranged, size);
  }

  [[nodiscard]] Sample on_reals(std::string_view name, const Sample& a, const Sample& b = {1}) const {
    return on_reals(*find_operation(name), a, b);
  }

  [[nodiscard]] Sample divide_reals(std::string_view name, const Sample& a, const Sample& b) const {
    Sample whole = on_reals(name == "floor_div" || name == "mod" ? "floor" : "trunc", on_reals("div", a, b));
    if (name == "trunc_div") return whole;
    // The others derive from the exact remainder. That agrees with `whole` where the quotient is far from an integer.
    whole.known = whole.known && whole.slack == 0 && std::abs(whole.value) < 0x1p20L && std::isfinite(b.value);
    return name == "floor_div" ? whole : on_reals("sub", a, on_reals("mul", whole, b));
  }

  [[nodiscard]] Sample on_integers(const Operation& operation, Type type, const Sample& a, const Sample& b) const {
    Sample y = derived(a, b);
    if (operation.divides() && (b.value == 0 || !b.known)) {
      y.may_fault = true;
      y.value = reference_.garbage;
      return y;
    }
    y.value = operation.on_integers(static_cast<int64_t>(a.value), static_cast<int64_t>(b.value));
    if (type != Type::Bool) return y;
    y.value = (operation.name == "not" ? a.value == 0 : y.value != 0) ? 1 : 0;
    for (const Sample& side : {a, b}) {
      const bool decides = operation.name == (side.value == 0 ? "and" : "or");
      if (decides && side.known && !side.may_fault) return side;
    }
    return y;
  }

  [[nodiscard]] Sample convert(int operand, Type type) const {
    Sample x = samples_[operand];
    if (terms_[operand].type == type) return x;
    if (type == Type::Float) return rounded(x);
    if (type == Type::Bool) return on_reals("ne", x, {0});
    const auto truncated = [](Real a) { return std::isnan(a) ? 0 : std::clamp(std::trunc(a), -0x1p63L, 0x1p63L - 1); };
    return {truncated(x.value), 0, x.known && truncated(x.value - x.slack) == truncated(x.value + x.slack),
            x.may_fault};
  }

  [[nodiscard]] Sample apply(const Term& term) const {
    const Operation& operation = *term.operation;
    const int first = term.operands.front();
    const int last = term.operands.back();
    const Type type = operation.working_type(std::array{terms_[first].type, terms_[last].type});
    const Sample a = convert(first, type);
    const Sample b = operation.arity == 2 ? convert(last, type) : Sample{1};
    if (type != Type::Float) return on_integers(operation, term.type, a, b);
    return operation.divides() ? divide_reals(operation.name, a, b) : on_reals(operation, a, b);
  }

  [[nodiscard]] Sample load(const Term& term) const {
    const Tensor& tensor = reference_.function.captures[term.slot];
    Sample y;
    int64_t element = 0;
    bool inside = true;
    for (int d = 0; d < tensor.view().rank; ++d) {
      const Sample& index = samples_[term.operands[d + 1]];
      const int64_t size = tensor.view().sizes[d];
      y = derived(y, index);
      inside = inside && index.known && index.value >= -size && index.value < size;
      if (inside) element = element * size + (static_cast<int64_t>(index.value) + size) % size;
    }
    y.may_fault = y.may_fault || !inside;
    if (!inside) {
      y.value = term.type == Type::Bool ? reference_.garbage & 1 : reference_.garbage;
    } else {
      y.value = term.type == Type::Float ? tensor.real(element) : Real(tensor.integer(element));
    }
    y.scored = term.slot == reference_.moved_capture;
    if (y.scored && element == reference_.moved_element) y.value += reference_.movement;
    return term.type == Type::Float ? rounded(y) : y;
  }

  [[nodiscard]] Sample choose(const Term& term) const {
    const Sample condition = convert(term.operands[0], Type::Bool);
    const Sample a = convert(term.operands[1], term.type);
    const Sample b = convert(term.operands[2], term.type);
    Sample y = condition.value != 0 ? a : b;
    y.known = y.known && condition.known;
    y.may_fault = y.may_fault || condition.may_fault || (!condition.known && (a.may_fault || b.may_fault));
    y.scored = a.scored || b.scored;
    return y;
  }

  [[nodiscard]] Sample evaluate(const Term& term) const {
    switch (term.kind) {
      case Kind::Input:
        if (term.type == Type::Int) return {Real(point_.indices.at(term.slot))};
        return rounded({.value = point_.score, .scored = true}, true);
      case Kind::Number: return term.type == Type::Float ? rounded({term.number}) : Sample{term.number};
      case Kind::Load: return load(term);
      case Kind::Convert: return convert(term.operands[0], term.type);
      case Kind::Where: return choose(term);
      case Kind::Operation: return apply(term);
      default: return {};
    }
  }

  const Reference& reference_;
  const Point& point_;
  const std::vector<Term>& terms_;
  std::vector<Sample> samples_;
};

}  // namespace

Point random_point(const Recipe& recipe, Random& random) {
  Point point{static_cast<float>(random.real(-4, 4))};
  point[Input::Batch] = random.between(0, 2);
  point[Input::Head] = random.between(0, 3);
  for (const Input input : {Input::Row, Input::Column, Input::QueryLength, Input::KeyLength}) {
    point[input] = random.between(0, recipe.length - 1);
  }
  return point;
}

std::ostream& operator<<(std::ostream& out, const Point& point) {
  return out << "score " << std::setprecision(20) << point.score << ", indices "
             << testing::PrintToString(point.indices);
}

bool Sample::allows(Real actual) const {
  return !known || same_value(actual, value) || std::abs(actual - value) <= slack;
}

std::ostream& operator<<(std::ostream& out, const Sample& sample) {
  return out << std::setprecision(20) << sample.value << " within " << sample.slack;
}

Sample Reference::operator()(const Point& point) const { return Evaluator(*this, point).result(); }

}  // namespace tilewright::test
