#include "tilewright/rows.h"
#include "torch/gate_reader.h"
#include "torch/rows.h"

namespace tilewright::binding {
namespace {

/// Where a gate's two inputs are.
enum class Packing : uint8_t {
  Apart,  ///< In x and up. Without up, the function is an activation.
  Halves,
  SwappedHalves,
  Interleaved,
};

constexpr std::string_view kShared = "Tensor x, Tensor? up, str gate, float[]? gate_numbers, int packing";

/// Members are in the order of kShared, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor x = stack.take<Tensor>();
  Tensor up = stack.take_optional_tensor();
  std::string gate = stack.take<std::string>();
  std::optional<std::vector<double>> numbers = stack.take<std::optional<std::vector<double>>>();
  int64_t packing = stack.take<int64_t>();

  [[nodiscard]] bool packed() const { return packing != static_cast<int>(Packing::Apart); }
  [[nodiscard]] std::string_view operation() const { return up || packed() ? "gated" : "activation"; }

  [[nodiscard]] std::pair<TensorView, TensorView> unpack(const TensorView& both) const {
    require(!up && packing > 0 && packing <= static_cast<int>(Packing::Interleaved),
            "gated: x holds both inputs only if there is no up, in a packing from 1 to 3");
    require(both.rank > 0 && width_of(both) % 2 == 0,
            "gated: without up, x holds both inputs, so its last dimension must be even, but it has shape ", both);
    const int64_t half = width_of(both) / 2;
    switch (static_cast<Packing>(packing)) {
      case Packing::Halves: return {columns(both, 0, half), columns(both, half, half)};
      case Packing::SwappedHalves: return {columns(both, half, half), columns(both, 0, half)};
      default: return {columns(both, 0, half, 2), columns(both, 1, half, 2)};
    }
  }

  [[nodiscard]] Gated inputs() const {
    Gated result{read_gate(operation(), gate, numbers, up || packed() ? 2 : 1), x.view(operation(), "x"),
                 up.view(operation(), "up")};
    if (packed()) std::tie(result.input, result.up) = unpack(result.input);
    return result;
  }
};

void forward(Stack& stack) {
  const Arguments given{stack};
  const Gated inputs = given.inputs();
  Fresh out(inputs.input, given.packed());
  gated(inputs, out.view, CallContext(out.view.device).get());
  stack.give(std::move(out.tensor));
}

void forward_into(Stack& stack) {
  const auto out = stack.take<Tensor>();
  const Arguments given{stack};
  const Gated inputs = given.inputs();
  gated(inputs, out.view(given.operation(), "out"), CallContext(inputs.input.device).get());
}

void backward(Stack& stack) {
  const auto grad_out = stack.take<Tensor>();
  const Arguments given{stack};
  const Gated inputs = given.inputs();
  Fresh grad_x(given.x.view(), given.packed());
  Fresh grad_up(given.up.view(), false);
  GatedGradients gradients{grad_out.view(given.operation(), "grad_out"), grad_x.view, grad_up.view};
  if (given.packed()) std::tie(gradients.input, gradients.up) = given.unpack(grad_x.view);
  gated_backward(inputs, gradients, CallContext(inputs.input.device).get());
  give_present(stack, grad_x, grad_up);
}

std::vector<Operator> operators() {
  return {{concat("gated(", kShared, ") -> Tensor"), boxed<forward>},
          {concat("gated_into(Tensor(a!) out, ", kShared, ") -> ()"), boxed<forward_into>},
          {concat("gated_backward(Tensor grad_out, ", kShared, ") -> Tensor[]"), boxed<backward>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
