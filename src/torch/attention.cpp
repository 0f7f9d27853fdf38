#include "tilewright/attention.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"
#include "torch/function_reader.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

enum Flag : uint8_t {
  kReturnLse = 1,
  kReturnMax = 2,
  kBatchInvariant = 4,
  kDeterministic = 8,
  kReturnResidual = 16,
  kNamesIeee = 32,
  kNamesTf32 = 64,
  kFrameworkTf32 = 128
};

constexpr std::string_view kOperation = "attention";

constexpr std::string_view kSharedSchema =
    "Tensor query, Tensor key, Tensor value, str mask, str score, Tensor[] captures, SymInt[] ints, float[] floats, "
    "float? scale, int flags, Tensor? sinks=None, float dropout=0., Tensor? seed=None, Tensor? query_offsets=None, "
    "Tensor? key_offsets=None, Tensor? key_starts=None, Tensor? key_lengths=None, Tensor? page_table=None, "
    "Tensor? key_scale=None, Tensor? value_scale=None, int key_splits=0";

struct SharedArguments {
  Tensor query;
  Tensor key;
  Tensor value;
  std::string mask;
  std::string score;
  std::vector<Tensor> captures;
  std::vector<int64_t> ints;
  std::vector<double> floats;
  std::optional<double> scale;
  int64_t flags = 0;
  Tensor sinks;
  double dropout = 0;
  Tensor seed;
  Tensor query_offsets;
  Tensor key_offsets;
  Tensor key_starts;
  Tensor key_lengths;
  Tensor page_table;
  Tensor key_scale;
  Tensor value_scale;
  int64_t key_splits = 0;
};

SharedArguments take_shared(Stack& stack) {
  return {
      .query = stack.take<Tensor>(),
      .key = stack.take<Tensor>(),
      .value = stack.take<Tensor>(),
      .mask = stack.take<std::string>(),
      .score = stack.take<std::string>(),
      .captures = stack.take<std::vector<Tensor>>(),
      .ints = stack.take<std::vector<int64_t>>(),
      .floats = stack.take<std::vector<double>>(),
      .scale = stack.take<std::optional<double>>(),
      .flags = stack.take<int64_t>(),
      .sinks = stack.take_optional_tensor(),
      .dropout = stack.take<double>(),
      .seed = stack.take_optional_tensor(),
      .query_offsets = stack.take_optional_tensor(),
      .key_offsets = stack.take_optional_tensor(),
      .key_starts = stack.take_optional_tensor(),
      .key_lengths = stack.take_optional_tensor(),
      .page_table = stack.take_optional_tensor(),
      .key_scale = stack.take_optional_tensor(),
      .value_scale = stack.take_optional_tensor(),
      .key_splits = stack.take<int64_t>(),
  };
}

AttentionInputs checked_inputs(const SharedArguments& given) {
  FunctionReader functions(kOperation, given.captures, given.ints, given.floats);
  AttentionInputs inputs{
      .query = given.query.view(kOperation, "query"),
      .key = given.key.view(kOperation, "key"),
      .value = given.value.view(kOperation, "value"),
      .mask = functions.read(given.mask, expr::Role::Mask),
      .score = functions.read(given.score, expr::Role::Score),
      .scale = given.scale,
      .sinks = given.sinks.view(kOperation, "sinks"),
      .dropout = given.dropout,
      .seed = given.seed.view(kOperation, "seed"),
      .query_offsets = given.query_offsets.view(kOperation, "query_offsets"),
      .key_offsets = given.key_offsets.view(kOperation, "key_offsets"),
      .key_starts = given.key_starts.view(kOperation, "key_starts"),
      .key_lengths = given.key_lengths.view(kOperation, "key_lengths"),
      .page_table = given.page_table.view(kOperation, "page_table"),
      .key_scale = given.key_scale.view(kOperation, "key_scale"),
      .value_scale = given.value_scale.view(kOperation, "value_scale"),
      .key_splits = static_cast<int>(std::clamp<int64_t>(given.key_splits, -kMaxSequenceLength, kMaxSequenceLength)),
      .batch_invariant = (given.flags & kBatchInvariant) != 0,
      .deterministic = (given.flags & kDeterministic) != 0,
      .framework_precision = (given.flags & kFrameworkTf32) != 0 ? Precision::Tf32 : Precision::Ieee,
  };
  if ((given.flags & kNamesTf32) != 0) inputs.precision = Precision::Tf32;
  if ((given.flags & kNamesIeee) != 0) inputs.precision = Precision::Ieee;
  functions.finish();
  check_attention(inputs);
  return inputs;
}

/// The tensors that an operator returns, in the order in which they are made.
class Results {
 public:
  TensorView rows_like(const TensorView& model, int64_t width) { return keep(Tensor::empty_like_rows(model, width)); }
  TensorView like(const TensorView& model) { return keep(Tensor::empty(model.shape(), model.dtype, model.device)); }
  TensorView per_row(const TensorView& query) {
    return keep(Tensor::empty(query.shape().first(3), accumulator_of(query.dtype), query.device));
  }
  void give_to(Stack& stack) { stack.give(std::move(tensors_)); }

 private:
  TensorView keep(Tensor tensor) { return tensors_.emplace_back(std::move(tensor)).view(); }

  std::vector<Tensor> tensors_;
};

void forward(Stack& stack) {
  const SharedArguments given = take_shared(stack);
  const AttentionInputs inputs = checked_inputs(given);
  Results results;
  const AttentionOutputs outputs{
      .out = results.rows_like(inputs.query, inputs.value.sizes[3]),
      .lse = (given.flags & kReturnLse) != 0 ? results.per_row(inputs.query) : TensorView(),
      .max_scores = (given.flags & kReturnMax) != 0 ? results.per_row(inputs.query) : TensorView(),
      .lse_residual = (given.flags & kReturnResidual) != 0 ? results.per_row(inputs.query) : TensorView(),
  };
  attention(inputs, outputs, CallContext(inputs.query.device).get());
  results.give_to(stack);
}

/// Each argument and each list costs PyTorch time, which shows in tiny calls, so the commonest call has its own form.
void forward_plain(Stack& stack) {
  const SharedArguments given{
      .query = stack.take<Tensor>(),
      .key = stack.take<Tensor>(),
      .value = stack.take<Tensor>(),
      .mask = stack.take<std::string>(),
      .ints = stack.take<std::optional<std::vector<int64_t>>>().value_or(std::vector<int64_t>()),
      .scale = stack.take<std::optional<double>>()};
  const AttentionInputs inputs = checked_inputs(given);
  Tensor out = Tensor::empty_like_rows(inputs.query, inputs.value.sizes[3]);
  attention(inputs, {.out = out.view()}, CallContext(inputs.query.device).get());
  stack.give(std::move(out));
}

void backward(Stack& stack) {
  const auto grad_out = stack.take<Tensor>();
  const Tensor grad_lse = stack.take_optional_tensor();
  const auto out = stack.take<Tensor>();
  const auto lse = stack.take<Tensor>();
  const auto wanted = stack.take<std::vector<int64_t>>();
  const SharedArguments given = take_shared(stack);
  const Tensor residual = stack.take_optional_tensor();
  const AttentionInputs inputs = checked_inputs(given);
  require(!inputs.page_table, kOperation, ": there is no backward pass with a page_table");

  Results results;
  AttentionGradients gradients{
      .out = grad_out.view(kOperation, "grad_out"),
      .lse = grad_lse.view(kOperation, "grad_lse"),
      .query = results.rows_like(inputs.query, inputs.query.sizes[3]),
      .key = results.rows_like(inputs.key, inputs.key.sizes[3]),
      .value = results.rows_like(inputs.value, inputs.value.sizes[3]),
      .delta = results.per_row(inputs.query),
      .sinks = inputs.sinks ? results.like(inputs.sinks) : TensorView(),
      .captures = std::vector<TensorView>(inputs.score.parameters.captures.size()),
  };
  for (const int64_t index : wanted) {
    const int64_t slot = index - std::ssize(inputs.mask.parameters.captures);
    require(slot >= 0 && slot < std::ssize(gradients.captures) && !gradients.captures[slot], kOperation,
            ": wanted_captures must name distinct captures of score, but holds ", index);
    gradients.captures[slot] = results.like(inputs.score.parameters.captures[slot]);
  }
  attention_backward(inputs,
                     {.out = out.view(kOperation, "out"),
                      .lse = lse.view(kOperation, "lse"),
                      .lse_residual = residual.view(kOperation, "lse_residual")},
                     gradients, CallContext(inputs.query.device).get());
  results.give_to(stack);
}

void explain(Stack& stack) {
  const SharedArguments given = take_shared(stack);
  const AttentionInputs inputs = checked_inputs(given);
  stack.give(explain_attention(inputs, CallContext(inputs.query.device).get(), (given.flags & kReturnLse) != 0));
}

std::vector<Operator> operators() {
  return {
      {concat("attention(", kSharedSchema, ") -> Tensor[]"), boxed<forward>},
      {"attention_plain(Tensor query, Tensor key, Tensor value, str mask, int[]? ints, float? scale) -> Tensor",
       boxed<forward_plain>},
      {concat("attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, int[] wanted_captures, ",
              kSharedSchema, ", *, Tensor? lse_residual=None) -> Tensor[]"),
       boxed<backward>},
      {concat("attention_explain(", kSharedSchema, ") -> str"), boxed<explain>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
