#include "core/error.h"
#include "core/scalar.h"
#include "tilewright/rows.h"
#include "torch/rows.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kOperation = "rms_norm";
constexpr std::string_view kShared = "Tensor x, Tensor? weight, float eps, bool unit_offset";

/// Members are in the order of kShared, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor x = stack.take<Tensor>();
  Tensor weight = stack.take_optional_tensor();
  double eps = stack.take<double>();
  bool unit_offset = take_bool(stack);

  [[nodiscard]] RmsNorm inputs(const Tensor& residual = {}) const {
    return {x.view(kOperation, "x"), weight.view(kOperation, "weight"), eps, unit_offset,
            residual.view(kOperation, "residual")};
  }
};

void forward(Stack& stack) {
  const Arguments given{stack};
  const RmsNorm inputs = given.inputs();
  Fresh out(inputs.input, true);
  rms_norm(inputs, {out.view}, CallContext(out.view.device).get());
  stack.give(std::move(out.tensor));
}

/// Gives out, then the sum if there is a residual, then the inverse RMS if it is wanted.
void forward_with_extras(Stack& stack) {
  const Arguments given{stack};
  const Tensor residual = stack.take_optional_tensor();
  const bool wants_inverse = take_bool(stack);
  const RmsNorm inputs = given.inputs(residual);
  const TensorView& x = inputs.input;
  Fresh out(x, true);
  Fresh sum(residual ? x : TensorView(), true);
  Fresh inverse(wants_inverse && x.rank > 0
                    ? TensorView(nullptr, accumulator_of(x.dtype), columns(x, 0, 1).shape(), {}, x.device)
                    : TensorView(),
                true);
  rms_norm(inputs, {out.view, sum.view, inverse.view}, CallContext(x.device).get());
  give_present(stack, out, sum, inverse);
}

void forward_into(Stack& stack) {
  const auto out = stack.take<Tensor>();
  const Tensor sum = stack.take_optional_tensor();
  const Arguments given{stack};
  const Tensor residual = stack.take_optional_tensor();
  const RmsNorm inputs = given.inputs(residual);
  rms_norm(inputs, {out.view(kOperation, "out"), sum.view(kOperation, "residual_out")},
           CallContext(inputs.input.device).get());
}

void backward(Stack& stack) {
  const auto grad_out = stack.take<Tensor>();
  const Tensor grad_sum = stack.take_optional_tensor();
  const Arguments given{stack};
  const bool wants_weight = take_bool(stack);
  const RmsNorm inputs = given.inputs();
  Fresh grad_x(inputs.input, true);
  Fresh grad_weight(wants_weight ? inputs.weight : TensorView(), true);
  rms_norm_backward(
      inputs,
      {grad_out.view(kOperation, "grad_out"), grad_sum.view(kOperation, "grad_sum"), grad_x.view, grad_weight.view},
      CallContext(inputs.input.device).get());
  give_present(stack, grad_x, grad_weight);
}

std::vector<Operator> operators() {
  return {{concat("rms_norm(", kShared, ") -> Tensor"), boxed<forward>},
          {concat("rms_norm_with_extras(", kShared, ", Tensor? residual, bool wants_inverse) -> Tensor[]"),
           boxed<forward_with_extras>},
          {concat("rms_norm_into(Tensor(a!) out, Tensor(b!)? residual_out, ", kShared, ", Tensor? residual) -> ()"),
           boxed<forward_into>},
          {concat("rms_norm_backward(Tensor grad_out, Tensor? grad_sum, ", kShared, ", bool wants_weight) -> Tensor[]"),
           boxed<backward>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
