#include "tilewright/cache.h"

#include "torch/operators.h"

namespace tilewright::binding {
namespace {

constexpr std::string_view kSchema =
    "append_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor key, Tensor value, Tensor? slots, "
    "Tensor? key_lengths, Tensor? key_starts, Tensor? page_table, Tensor? offsets, Tensor? key_scale, "
    "Tensor? value_scale, Tensor? query, Tensor(c!)? rotated_query, Tensor? cos, Tensor? sin, Tensor? positions, "
    "Tensor? query_positions, int interleaved) -> ()";

/// Members are in the order of kSchema, since each takes the next argument.
struct Arguments {
  Stack& stack;
  Tensor key_cache = stack.take<Tensor>();
  Tensor value_cache = stack.take<Tensor>();
  Tensor key = stack.take<Tensor>();
  Tensor value = stack.take<Tensor>();
  Tensor slots = stack.take_optional_tensor();
  Tensor key_lengths = stack.take_optional_tensor();
  Tensor key_starts = stack.take_optional_tensor();
  Tensor page_table = stack.take_optional_tensor();
  Tensor offsets = stack.take_optional_tensor();
  Tensor key_scale = stack.take_optional_tensor();
  Tensor value_scale = stack.take_optional_tensor();
  Tensor query = stack.take_optional_tensor();
  Tensor rotated_query = stack.take_optional_tensor();
  Tensor cos = stack.take_optional_tensor();
  Tensor sin = stack.take_optional_tensor();
  Tensor positions = stack.take_optional_tensor();
  Tensor query_positions = stack.take_optional_tensor();
  int64_t interleaved = stack.take<int64_t>();
};

void append(Stack& stack) {
  const Arguments given{stack};
  const auto view = [](const Tensor& tensor, std::string_view name) { return tensor.view("append_cache", name); };
  append_cache(
      {
          .key_cache = view(given.key_cache, "key_cache"),
          .value_cache = view(given.value_cache, "value_cache"),
          .key = view(given.key, "key"),
          .value = view(given.value, "value"),
          .slots = view(given.slots, "slots"),
          .key_lengths = view(given.key_lengths, "key_lengths"),
          .key_starts = view(given.key_starts, "key_starts"),
          .page_table = view(given.page_table, "page_table"),
          .offsets = view(given.offsets, "offsets"),
          .key_scale = view(given.key_scale, "key_scale"),
          .value_scale = view(given.value_scale, "value_scale"),
          .rotation = {view(given.cos, "cos"), view(given.sin, "sin"), given.interleaved != 0,
                       view(given.positions, "positions"), view(given.query_positions, "query_positions")},
          .query = view(given.query, "query"),
          .rotated_query = view(given.rotated_query, "rotated_query"),
      },
      CallContext(view(given.key_cache, "key_cache").device).get());
}

std::vector<Operator> operators() { return {{std::string(kSchema), boxed<append>}}; }

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
