#include "tilewright/moe.h"

#include <array>

#include "torch/codes.h"
#include "torch/gate_reader.h"
#include "torch/matmul_arguments.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kOperation = "moe";
constexpr std::string_view kSchema =
    "Tensor x, Tensor w_up, Tensor w_down, Tensor? b_up, Tensor? b_down, Tensor expert_weights, Tensor expert_ids, "
    "Tensor? token_ids, str gate, float[]? gate_numbers, int layout, int flags";

/// Members are in the order of kSchema, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor x = stack.take<Tensor>();
  Tensor w_up = stack.take<Tensor>();
  Tensor w_down = stack.take<Tensor>();
  Tensor b_up = stack.take_optional_tensor();
  Tensor b_down = stack.take_optional_tensor();
  Tensor expert_weights = stack.take<Tensor>();
  Tensor expert_ids = stack.take<Tensor>();
  Tensor token_ids = stack.take_optional_tensor();
  std::string gate = stack.take<std::string>();
  std::optional<std::vector<double>> gate_numbers = stack.take<std::optional<std::vector<double>>>();
  int64_t layout = stack.take<int64_t>();
  int64_t flags = stack.take<int64_t>();

  [[nodiscard]] Moe layer() const {
    const auto halves = choice<GateLayout>(kOperation, "layout", layout);
    return {.x = x.view(kOperation, "x"),
            .up = {w_up.view(kOperation, "w_up")},
            .down = {w_down.view(kOperation, "w_down")},
            .up_bias = b_up.view(kOperation, "b_up"),
            .down_bias = b_down.view(kOperation, "b_down"),
            .routing = {.expert_ids = expert_ids.view(kOperation, "expert_ids"),
                        .token_ids = token_ids.view(kOperation, "token_ids"),
                        .weights = expert_weights.view(kOperation, "expert_weights")},
            .gate = read_gate(kOperation, gate, gate_numbers, halves == GateLayout::Single ? 1 : 2),
            .halves = halves,
            .options = matmul_options(flags)};
  }
};

struct QuantizedArguments {
  Stack& stack;
  Arguments rest{stack};
  CodeArguments up{stack};
  CodeArguments down{stack};

  [[nodiscard]] Moe layer() const {
    Moe layer = rest.layer();
    layer.up.quantization = up.of(kOperation, "w_up", layer.up.values);
    layer.down.quantization = down.of(kOperation, "w_down", layer.down.values);
    return layer;
  }
};

template <class Given>
void forward(Stack& stack) {
  const Given given{stack};
  const Moe layer = given.layer();
  Tensor out = Tensor::empty(moe_shape(layer), layer.x.dtype, layer.x.device);
  moe(layer, out.view(), {}, CallContext(layer.x.device).get());
  stack.give(std::move(out));
}

void forward_saving(Stack& stack) {
  const Arguments given{stack};
  const Moe layer = given.layer();
  std::vector<Tensor> results;
  results.push_back(Tensor::empty(moe_shape(layer), layer.x.dtype, layer.x.device));
  results.push_back(
      Tensor::empty(std::array{layer.routing.expert_ids.numel(), layer.up.columns()}, layer.x.dtype, layer.x.device));
  moe(layer, results[0].view(), results[1].view(), CallContext(layer.x.device).get());
  stack.give(std::move(results));
}

void backward(Stack& stack) {
  const auto grad_out = stack.take<Tensor>();
  const auto before_gate = stack.take<Tensor>();
  WantedGradients wanted(stack.take<int64_t>());
  const Arguments given{stack};
  const Moe layer = given.layer();
  moe_shape(layer);
  const MoeGradients gradients{grad_out.view(kOperation, "grad_out"),
                               wanted.next(layer.x),
                               wanted.next(layer.up),
                               wanted.next(layer.down),
                               wanted.next(layer.up_bias),
                               wanted.next(layer.down_bias),
                               wanted.next(layer.routing.weights)};
  moe_backward(layer, before_gate.view(kOperation, "before_gate"), gradients, CallContext(layer.x.device).get());
  wanted.give_to(stack);
}

void explain(Stack& stack) {
  const QuantizedArguments given{stack};
  const Moe layer = given.layer();
  stack.give(explain_moe(layer, CallContext(layer.x.device).get()));
}

std::vector<Operator> operators() {
  const std::string quantized =
      concat(kSchema, ", ", CodeArguments::schema("up_"), ", ", CodeArguments::schema("down_"));
  return {{concat("moe(", kSchema, ") -> Tensor"), boxed<forward<Arguments>>},
          {concat("quantized_moe(", quantized, ") -> Tensor"), boxed<forward<QuantizedArguments>>},
          {concat("moe_saving(", kSchema, ") -> Tensor[]"), boxed<forward_saving>},
          {concat("moe_backward(Tensor grad_out, Tensor before_gate, int wanted, ", kSchema, ") -> Tensor[]"),
           boxed<backward>},
          {concat("moe_explain(", quantized, ") -> str"), boxed<explain>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
