// The built-in gates and activations. Every backend, and every derivative, comes from these statements.
#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/fork_safety.h"
#include "expr/gate.h"
#include "expr/graph.h"

namespace tilewright {
namespace {

using Numbers = std::span<const Expr>;

struct Named {
  std::string_view name;
  Function function;
};

Named gate(std::string_view name, Expr (*body)(Expr, Expr, Numbers), std::vector<double> defaults = {}) {
  expr::Graph graph;
  std::vector<Expr> numbers;
  numbers.reserve(defaults.size());
  for (int n = 0; n < std::ssize(defaults); ++n)
    numbers.push_back(graph.leaf(expr::Op::Parameter, expr::Type::Float, n));
  const Expr result = body(graph.input(expr::kGateInput), graph.input(expr::kUpInput), numbers);
  return {name, {define(graph, result, {.floats = numbers.size()}, expr::Role::Gate), {.floats = std::move(defaults)}}};
}

Expr clamped_swiglu(Expr g, Expr u, Numbers numbers) {
  const Expr alpha = numbers[0];
  const Expr limit = numbers[1];
  g = min(g, limit);
  return (min(max(u, -limit), limit) + 1.0) * times_sigmoid(g, alpha * g);
}

const Function& find(std::span<const Named> table, std::string_view name, std::string_view what) {
  const auto found = std::ranges::find(table, name, &Named::name);
  if (found != table.end()) return found->function;
  std::string known;
  for (const Named& entry : table) known += concat(known.empty() ? "" : ", ", entry.name);
  fail("no ", what, " is named \"", name, "\"; the choices are ", known);
}

}  // namespace

Function named_gate(std::string_view name, std::vector<double> numbers) {
  const ForkBlocker blocker;
  static const std::vector<Named> table = {
      gate("swiglu", [](Expr g, Expr u, Numbers) { return silu(g) * u; }),
      gate("geglu", [](Expr g, Expr u, Numbers) { return gelu(g) * u; }),
      gate("geglu_tanh", [](Expr g, Expr u, Numbers) { return gelu_tanh(g) * u; }),
      gate("reglu", [](Expr g, Expr u, Numbers) { return relu(g) * u; }),
      gate("fatrelu", [](Expr g, Expr u, Numbers threshold) { return where(g > threshold[0], g, 0.0) * u; }, {0}),
      gate("clamped_swiglu", clamped_swiglu, {1.702, 7}),
  };
  Function function = find(table, name, "gate");
  if (numbers.empty()) return function;
  const size_t expected = function.parameters.floats.size();
  require(numbers.size() == expected, "the gate ", name, " takes ", expected, " numbers, not ", numbers.size());
  function.parameters.floats = std::move(numbers);
  return function;
}

Function named_activation(std::string_view name) {
  const ForkBlocker blocker;
  static const std::vector<Named> table = {
      {"silu", make_activation(silu)},
      {"gelu", make_activation(gelu)},
      {"gelu_tanh", make_activation(gelu_tanh)},
      {"gelu_quick", make_activation([](Expr x) { return times_sigmoid(x, 1.702 * x); })},
      {"relu", make_activation(relu)},
      {"relu2", make_activation([](Expr x) { return relu(x) * relu(x); })},
      {"sigmoid", make_activation(sigmoid)},
      {"identity", make_activation([](Expr x) { return x; })},
  };
  return find(table, name, "activation");
}

}  // namespace tilewright
