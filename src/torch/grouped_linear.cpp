#include "torch/codes.h"
#include "torch/gate_reader.h"
#include "torch/matmul_arguments.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kOperation = "grouped_linear";
constexpr std::string_view kSchema =
    "Tensor x, Tensor weight, Tensor? bias, Tensor? expert_weights, Tensor? expert_ids, Tensor? ends, Tensor? order, "
    "int top_k, int x_rows, int out_rows, str gate, float[]? gate_numbers, int layout, int flags";

/// Members are in the order of kSchema, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor x = stack.take<Tensor>();
  Tensor weight = stack.take<Tensor>();
  Tensor bias = stack.take_optional_tensor();
  Tensor expert_weights = stack.take_optional_tensor();
  Tensor expert_ids = stack.take_optional_tensor();
  Tensor ends = stack.take_optional_tensor();
  Tensor order = stack.take_optional_tensor();
  int64_t top_k = stack.take<int64_t>();
  int64_t x_rows = stack.take<int64_t>();
  int64_t out_rows = stack.take<int64_t>();
  std::string gate = stack.take<std::string>();
  std::optional<std::vector<double>> gate_numbers = stack.take<std::optional<std::vector<double>>>();
  int64_t layout = stack.take<int64_t>();
  int64_t flags = stack.take<int64_t>();

  [[nodiscard]] GroupedLinear linear() const {
    const auto halves = choice<GateLayout>(kOperation, "layout", layout);
    return {.x = x.view(kOperation, "x"),
            .x_rows = choice<RowOrder>(kOperation, "x_rows", x_rows),
            .weights = {weight.view(kOperation, "weight")},
            .bias = bias.view(kOperation, "bias"),
            .routing = {.expert_ids = expert_ids.view(kOperation, "expert_ids"),
                        .ends = ends.view(kOperation, "ends"),
                        .order = order.view(kOperation, "order"),
                        .top_k = top_k,
                        .weights = expert_weights.view(kOperation, "expert_weights")},
            .gate = gate.empty() ? Function()
                                 : read_gate(kOperation, gate, gate_numbers, halves == GateLayout::Single ? 1 : 2),
            .halves = halves,
            .out_rows = choice<RowOrder>(kOperation, "out_rows", out_rows),
            .options = matmul_options(flags)};
  }
};

struct QuantizedArguments {
  Stack& stack;
  Arguments rest{stack};
  CodeArguments of_weight{stack};
  CodeArguments of_x{stack};
  int64_t dtype = stack.take<int64_t>();

  [[nodiscard]] GroupedLinear linear() const {
    GroupedLinear linear = rest.linear();
    linear.weights.quantization = of_weight.of(kOperation, "weight", linear.weights.values);
    linear.x_quantization = of_x.of(kOperation, "x", linear.x);
    linear.dtype = dtype_numbered(kOperation, dtype);
    return linear;
  }
};

void explain(Stack& stack) {
  const QuantizedArguments given{stack};
  const GroupedLinear linear = given.linear();
  stack.give(explain_grouped_linear(linear, CallContext(linear.x.device).get()));
}

template <class Given>
void forward(Stack& stack) {
  const Given given{stack};
  const GroupedLinear linear = given.linear();
  const DType dtype = size_of(linear.x.dtype) == 1 ? linear.dtype : linear.x.dtype;
  Tensor out = Tensor::empty(grouped_linear_shape(linear), dtype, linear.x.device);
  grouped_linear(linear, out.view(), CallContext(linear.x.device).get());
  stack.give(std::move(out));
}

void backward(Stack& stack) {
  const auto grad_out = stack.take<Tensor>();
  WantedGradients wanted(stack.take<int64_t>());
  const Arguments given{stack};
  const GroupedLinear linear = given.linear();
  grouped_linear_shape(linear);
  const GroupedLinearGradients gradients{grad_out.view(kOperation, "grad_out"), wanted.next(linear.x),
                                         wanted.next(linear.weights), wanted.next(linear.bias),
                                         wanted.next(linear.routing.weights)};
  grouped_linear_backward(linear, gradients, CallContext(linear.x.device).get());
  wanted.give_to(stack);
}

std::vector<Operator> operators() {
  const std::string quantized =
      concat(kSchema, ", ", CodeArguments::schema(""), ", ", CodeArguments::schema("x_"), ", int dtype");
  return {{concat("grouped_linear(", kSchema, ") -> Tensor"), boxed<forward<Arguments>>},
          {concat("quantized_grouped_linear(", quantized, ") -> Tensor"), boxed<forward<QuantizedArguments>>},
          {concat("grouped_linear_explain(", quantized, ") -> str"), boxed<explain>},
          {concat("grouped_linear_backward(Tensor grad_out, int wanted, ", kSchema, ") -> Tensor[]"), boxed<backward>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
