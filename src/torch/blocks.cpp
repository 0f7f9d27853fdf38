#include "tilewright/blocks.h"

#include <array>

#include "torch/function_reader.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kOperation = "block mask";

constexpr std::string_view kMaskSchema =
    "str mask, Tensor[] captures, SymInt[] ints, float[] floats, SymInt query_length, SymInt key_length, "
    "SymInt block_queries, SymInt block_keys";

struct MaskArguments {
  std::string text;
  std::vector<Tensor> captures;
  std::vector<int64_t> ints;
  std::vector<double> floats;
  BlockGrid grid;

  [[nodiscard]] Function mask() const {
    FunctionReader functions(kOperation, captures, ints, floats);
    Function function = functions.read(text, expr::Role::Mask);
    functions.finish();
    return function;
  }
};

MaskArguments take_mask(Stack& stack) {
  return {stack.take<std::string>(),
          stack.take<std::vector<Tensor>>(),
          stack.take<std::vector<int64_t>>(),
          stack.take<std::vector<double>>(),
          {stack.take<int64_t>(), stack.take<int64_t>(), stack.take<int64_t>(), stack.take<int64_t>()}};
}

void classify(Stack& stack) {
  const auto states = stack.take<Tensor>();
  const MaskArguments given = take_mask(stack);
  const TensorView table = states.view(kOperation, "states");
  classify_blocks(given.mask(), given.grid, table, CallContext(table.device).get());
}

void imply(Stack& stack) {
  const auto states = stack.take<Tensor>();
  const MaskArguments given = take_mask(stack);
  const auto batch = stack.take<int64_t>();
  const auto heads = stack.take<int64_t>();
  stack.give_bool(
      bounds_imply_blocks(given.mask(), given.grid, batch, heads, states.view(kOperation, "states"), torch_context()));
}

void tabulate(Stack& stack) {
  const auto counts = stack.take<Tensor>();
  const auto indices = stack.take<Tensor>();
  const Tensor full_counts = stack.take_optional_tensor();
  const Tensor full_indices = stack.take_optional_tensor();
  const auto columns = stack.take<int64_t>();
  const BlockList partial{counts.view(kOperation, "kv_num_blocks"), indices.view(kOperation, "kv_indices")};
  const BlockList full{full_counts.view(kOperation, "full_kv_num_blocks"),
                       full_indices.view(kOperation, "full_kv_indices")};
  require(partial.counts.rank == 3, kOperation, ": kv_num_blocks must have 3 dimensions, but has shape ",
          partial.counts);
  require(columns >= 0, kOperation, ": columns must not be negative, but is ", columns);

  const auto per_row = [&](int64_t width, DType dtype) {
    const auto& sizes = partial.counts.sizes;
    return Tensor::empty(std::array{sizes[0], sizes[1], sizes[2], width}, dtype, partial.counts.device);
  };
  std::vector<Tensor> table;
  table.push_back(per_row(columns, DType::UInt8));
  table.push_back(per_row(2, DType::Int32));
  tabulate_blocks(partial, full, {table[0].view(), table[1].view()}, CallContext(partial.counts.device).get());
  stack.give(std::move(table));
}

std::vector<Operator> operators() {
  return {{concat("classify_blocks(Tensor(a!) states, ", kMaskSchema, ") -> ()"), boxed<classify>},
          {concat("bounds_imply_blocks(Tensor states, ", kMaskSchema, ", int batch, int heads) -> bool"), boxed<imply>},
          {"tabulate_blocks(Tensor counts, Tensor indices, Tensor? full_counts, Tensor? full_indices, SymInt columns) "
           "-> Tensor[]",
           boxed<tabulate>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
