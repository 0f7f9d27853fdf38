// Runs the library's programs with its scalar evaluator.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "expr/evaluate.h"
#include "expr/graph.h"
#include "expr/lower.h"
#include "support/reference.h"

namespace tilewright::test {

using expr::Heads;
using expr::Input;
using expr::Node;
using expr::Op;
using expr::Program;
using expr::Purpose;
using expr::Role;
using expr::Value;
using Values = std::vector<Value>;

/// Powers of two, so that the tests can undo them exactly.
inline constexpr double kScale = 0.25;
inline constexpr double kUpstream = -2;

inline Real as_real(Value value, Type type) { return is_real(type) ? value.real() : Real(value.bits); }

/// A function's parameters and a precision, with which any program made from it can run.
struct Runner {
  const Parameters& parameters;
  Precision precision;

  [[nodiscard]] Values nodes(const Program& program, const Point& point, const Values& row_terms = {},
                             const Values& column_terms = {}) const {
    const auto read = [&](const Node& node) {
      if (node.op != Op::Input) return (node.op == Op::RowTerm ? row_terms : column_terms).at(node.slot);
      if (node.type == Type::Int) return Value{point.indices.at(node.slot)};
      if (node.is(Input::Score)) return Value::of(static_cast<double>(point.score) / kScale);
      return Value::of(node.is(Input::Scale) ? kScale : kUpstream);
    };
    return evaluate(program, parameters, read, precision);
  }

  [[nodiscard]] Values outputs(const Program& program, const Point& point, const Values& row_terms = {},
                               const Values& column_terms = {}) const {
    return expr::outputs_of(program, nodes(program, point, row_terms, column_terms));
  }
};

/// The least and the greatest value of each term, as a tile-bounds program wants them.
inline Values extremes(const Program& terms, const std::vector<Values>& samples) {
  Values ends;
  for (size_t k = 0; k < terms.outputs.size(); ++k) {
    const auto real = [&](const Values& values) { return as_real(values[k], terms.output(k).type); };
    const auto nan = std::find_if(samples.begin(), samples.end(), [&](const Values& x) { return std::isnan(real(x)); });
    const auto [least, most] = std::minmax_element(samples.begin(), samples.end(),
                                                   [&](const Values& a, const Values& b) { return real(a) < real(b); });
    for (const auto end : {least, most}) ends.push_back((nan == samples.end() ? *end : *nan)[k]);
  }
  return ends;
}

inline Program lowered(const RandomFunction& drawn, Purpose purpose, Heads heads, std::span<const int> captures = {}) {
  return lower(drawn.function.definition->program(), purpose, heads, captures);
}

inline Heads any_heads(Random& random) { return random.pick({Heads::One, Heads::Mixed}); }
inline Precision any_precision(Random& random) { return random.pick({Precision::Single, Precision::Double}); }

/// A mask, or a score change that computes in any type.
inline Recipe any_recipe(Random& random) {
  const Type result = random.pick({Type::Bool, Type::Int, Type::Float});
  return {.role = result == Type::Bool ? Role::Mask : Role::Score,
          .result = result,
          .depth = static_cast<int>(random.between(1, 5)),
          .extreme = random.pick({0.0, 0.1, 0.5})};
}

}  // namespace tilewright::test
