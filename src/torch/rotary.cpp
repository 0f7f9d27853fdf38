#include <algorithm>

#include "core/error.h"
#include "tilewright/rows.h"
#include "torch/rows.h"

namespace tilewright::binding {
namespace {

enum Flag : uint8_t { kInterleaved = 1, kFullTables = 2, kInverse = 4 };

constexpr std::string_view kOperation = "rotary";
/// `axis` is where the tables gain a dimension, as by `unsqueeze`, which would cost as much as a short call.
constexpr std::string_view kShared = "Tensor cos, Tensor sin, int flags, int? axis";

TensorView unsqueezed(TensorView table, std::optional<int64_t> axis) {
  if (!axis) return table;
  const int64_t at = *axis < 0 ? *axis + table.rank + 1 : *axis;
  require(table.rank < kMaxRank && at >= 0 && at < table.rank, "rotary: unsqueeze_dim ", *axis,
          " is not before the last dimension of cos and sin ", table);
  for (auto* values : {&table.sizes, &table.strides}) std::shift_right(values->begin() + at, values->end(), 1);
  table.sizes[at] = 1;
  ++table.rank;
  return table;
}

/// Members are in the order of the schemas, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor x = stack.take<Tensor>();
  Tensor key = stack.take_optional_tensor();
  Tensor cos = stack.take<Tensor>();
  Tensor sin = stack.take<Tensor>();
  int64_t flags = stack.take<int64_t>();
  std::optional<int64_t> axis = stack.take<std::optional<int64_t>>();

  [[nodiscard]] Rotary in_place() const {
    const TensorView rows = x.view(kOperation, "x");
    const TensorView keys = key.view(kOperation, "key");
    return {.input = rows,
            .out = rows,
            .key = keys,
            .key_out = keys,
            .cos = unsqueezed(cos.view(kOperation, "cos"), axis),
            .sin = unsqueezed(sin.view(kOperation, "sin"), axis),
            .interleaved = (flags & kInterleaved) != 0,
            .full_tables = (flags & kFullTables) != 0,
            .inverse = (flags & kInverse) != 0};
  }
};

void forward(Stack& stack) {
  const Arguments given{stack};
  Rotary call = given.in_place();
  Fresh out(call.input, true);
  Fresh key_out(call.key, true);
  call.out = out.view;
  call.key_out = key_out.view;
  rotary(call, CallContext(call.input.device).get());
  give_present(stack, out, key_out);
}

void forward_in_place(Stack& stack) {
  const Arguments given{stack};
  const Rotary call = given.in_place();
  rotary(call, CallContext(call.input.device).get());
}

void pairs(Stack& stack) {
  std::array<Tensor, 6> tensors;
  for (Tensor& tensor : tensors) tensor = stack.take<Tensor>();
  const auto& [x1, x2, cos, sin, out1, out2] = tensors;
  const PairRotation call{x1.view(kOperation, "x1"),
                          x2.view(kOperation, "x2"),
                          out1.view(kOperation, "out1"),
                          out2.view(kOperation, "out2"),
                          cos.view(kOperation, "cos"),
                          sin.view(kOperation, "sin"),
                          take_bool(stack)};
  rotate_pairs(call, CallContext(call.first.device).get());
}

std::vector<Operator> operators() {
  return {{concat("rotary(Tensor x, Tensor? key, ", kShared, ") -> Tensor[]"), boxed<forward>},
          {concat("rotary_in_place(Tensor(a!) x, Tensor(b!)? key, ", kShared, ") -> ()"), boxed<forward_in_place>},
          {"rotate_pairs(Tensor x1, Tensor x2, Tensor cos, Tensor sin, Tensor(a!) out1, Tensor(b!) out2, bool inverse) "
           "-> ()",
           boxed<pairs>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
