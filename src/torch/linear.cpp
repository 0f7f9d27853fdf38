// A linear layer, with as little around the product as a call of one row can afford.
#include "torch/codes.h"
#include "torch/matmul_arguments.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kOperation = "linear";

TensorView as_rows(const TensorView& x) {
  require(x.rank >= 1, "linear: x must have at least one dimension");
  if (x.rank <= 2) return with_rank(x, 2);
  require(x.is_contiguous(), "linear: x must be contiguous if it has more than two dimensions");
  int64_t rows = 1;
  for (const int64_t size : x.shape().first(x.rank - 1)) rows *= size;
  return {x.data, x.dtype, {rows, x.sizes[x.rank - 1]}, x.device};
}

void forward(Stack& stack) {
  const auto x = stack.take<Tensor>();
  const auto weight = stack.take<Tensor>();
  const Tensor bias = stack.take_optional_tensor();
  const CodeArguments codes{stack};
  const auto flags = stack.take<int64_t>();

  TensorView shape = x.view(kOperation, "x");
  const TensorView matrix = weight.view(kOperation, "weight");
  require(matrix.rank == 2, "linear: weight must have 2 dimensions, but has shape ", matrix);
  const GroupedLinear linear{.x = as_rows(shape),
                             .weights = {with_rank(matrix, 3), codes.of(kOperation, "weight", matrix)},
                             .bias = with_rank(bias.view(kOperation, "bias"), 2),
                             .options = matmul_options(flags)};
  shape.sizes[shape.rank - 1] = grouped_linear_shape(linear)[1];
  Tensor out = Tensor::empty(shape.shape(), shape.dtype, shape.device);
  grouped_linear(linear, as_rows(out.view()), CallContext(shape.device).get());
  stack.give(std::move(out));
}

std::vector<Operator> operators() {
  return {
      {concat("linear(Tensor x, Tensor weight, Tensor? bias, ", CodeArguments::schema(""), ", int flags) -> Tensor"),
       boxed<forward>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
