// Attention's front end: it validates once, for every backend, and picks one.
#include "tilewright/attention.h"

#include <array>

#include "core/scalar.h"
#include "cpu/attention/attention.h"
#include "gpu/attention/attention.h"
#include "gpu/dispatch.h"
#include "ops/checker.h"

namespace tilewright {
namespace {

using ops::Checker;

Checker checker_for(const AttentionInputs& in) { return {"attention", "query", in.query.device}; }

void check_operands(const Checker& check, const AttentionInputs& in) {
  const TensorView& q = in.query;
  const TensorView& k = in.key;
  const TensorView& v = in.value;
  check.tensor("query", q, 4);
  check.tensor("key", k, in.page_table && k.rank == 5 ? 5 : 4);
  check.tensor("value", v, 4);
  check.that(q.dtype >= DType::Float16, "query must have dtype float16, bfloat16, float32 or float64, but has ",
             q.dtype);
  const bool narrow_cache = is_float8(k.dtype) && q.dtype != DType::Float64;
  check.that(k.dtype == q.dtype || narrow_cache, "key has dtype ", k.dtype, ", but query has ", q.dtype);
  check.that(v.dtype == k.dtype, "value has dtype ", v.dtype, ", but key has ", k.dtype);

  const int64_t key_size = k.sizes[3] * (k.rank == 5 ? k.sizes[4] : 1);
  check.that(key_size == q.sizes[3], "key has head size ", key_size, ", but query has ", q.sizes[3], " (query ", q,
             ", key ", k, ")");
  check.that(q.sizes[3] <= kMaxHeadSize, "query has head size ", q.sizes[3], "; the limit is ", kMaxHeadSize);
  check.that(v.sizes[3] <= kMaxHeadSize, "value has head size ", v.sizes[3], "; the limit is ", kMaxHeadSize);
  check.that(k.sizes[1] > 0 ? q.sizes[1] % k.sizes[1] == 0 : q.sizes[1] == 0, "key has ", k.sizes[1],
             " heads, which does not divide query's ", q.sizes[1], " (query ", q, ", key ", k, ")");
  check.that(v.sizes[0] == k.sizes[0] && v.sizes[1] == k.sizes[1] && v.sizes[2] == k.sizes[2],
             "value must have the batch, heads and length of key (key ", k, ", value ", v, ")");
}

void check_sequences(const Checker& check, const AttentionInputs& in) {
  int64_t count = in.query.sizes[0];
  if (in.query_offsets) {
    check.indices("query_offsets", in.query_offsets, 1);
    check.that(count == 1, "with query_offsets, query must have batch 1, but has shape ", in.query);
    count = in.query_offsets.sizes[0] - 1;
    check.that(count >= 0, "query_offsets must not be empty");
  }
  const auto per_sequence = [&](std::string_view name, const TensorView& list, int rank, int64_t entries) {
    if (!list) return;
    check.indices(name, list, rank);
    check.that(list.sizes[0] == entries, name, " must have ", entries, " entries for ", count,
               " sequences, but has shape ", list);
  };
  per_sequence("key_offsets", in.key_offsets, 1, count + 1);
  per_sequence("key_starts", in.key_starts, 1, count);
  per_sequence("key_lengths", in.key_lengths, 1, count);
  per_sequence("page_table", in.page_table, 2, count);

  const int64_t batch = in.key.sizes[0];
  if (!in.page_table) {
    check.that(batch == 1 || !in.key_offsets, "with key_offsets, key must have batch 1, but has shape ", in.key);
    check.that(batch == 1 || batch == count, "key has batch ", batch, ", which is neither 1 nor query's ", count,
               " (query ", in.query, ", key ", in.key, ")");
  }
  check.that(in.query.sizes[2] <= kMaxSequenceLength, "query is longer than the limit of ", kMaxSequenceLength);
  const int64_t pages = in.page_table ? std::max<int64_t>(1, in.page_table.sizes[1]) : 1;
  check.that(in.key.sizes[2] <= kMaxSequenceLength / pages, "key is longer than the limit of ", kMaxSequenceLength);
}

void check_options(const Checker& check, const AttentionInputs& in) {
  const auto one_element = [&](std::string_view name, const TensorView& view, DType dtype) {
    if (!view) return;
    check.tensor(name, view, view.rank);
    check.dtype(name, view, dtype);
    check.that(view.numel() == 1, name, " must have one element, but has shape ", view);
  };
  one_element("key_scale", in.key_scale, DType::Float32);
  one_element("value_scale", in.value_scale, DType::Float32);
  one_element("seed", in.seed, DType::Int64);
  if (in.sinks) {
    check.shape("sinks", in.sinks, in.query.shape().subspan(1, 1));
    check.that(in.sinks.dtype >= DType::Float16, "sinks must have a float dtype, but has ", in.sinks.dtype);
  }
  check.that(in.dropout >= 0 && in.dropout <= 1, "dropout must lie in [0, 1], but is ", in.dropout);
  check.that(in.dropout == 0 || in.seed, "dropout needs a seed");
  check.that(in.key_splits >= 0, "key_splits must not be negative, but is ", in.key_splits);
  check.that(in.key_splits <= 1 || !in.batch_invariant, "key_splits must be 0 or 1 with batch_invariant");
  check.function(in.mask, expr::Role::Mask);
  check.function(in.score, expr::Role::Score);
}

std::array<int64_t, 4> output_shape(const AttentionInputs& in) {
  return {in.query.sizes[0], in.query.sizes[1], in.query.sizes[2], in.value.sizes[3]};
}

void check_statistic(const Checker& check, const AttentionInputs& in, std::string_view name, const TensorView& view) {
  check.like(name, view, in.query.shape().first(3), accumulator_of(in.query.dtype));
}

void check_gradients(const Checker& check, const AttentionInputs& in, const AttentionGradients& gradients) {
  check.that(!in.page_table, "there is no backward pass with a page_table");
  check.that(!is_float8(in.key.dtype) && !in.key_scale && !in.value_scale,
             "there is no backward pass for FP8 keys, key_scale or value_scale");
  check.that(!in.key_starts || in.key_offsets || in.key.sizes[0] == in.key_starts.sizes[0],
             "there is no backward pass with key_starts on a key that sequences share");
  check.like("grad_out", gradients.out, output_shape(in), in.query.dtype);
  if (gradients.lse) check_statistic(check, in, "grad_lse", gradients.lse);
  check_statistic(check, in, "delta", gradients.delta);
  check.writable("delta", gradients.delta, false);

  const auto gradient_of = [&](std::string_view name, const TensorView& gradient, const TensorView& tensor,
                               bool by_rows) {
    check.like(name, gradient, tensor.shape(), tensor.dtype);
    check.that(tensor.dtype >= DType::Float16, name, " is wanted, but the dtype is ", tensor.dtype);
    check.writable(name, gradient, by_rows);
  };
  gradient_of("the gradient of query", gradients.query, in.query, true);
  gradient_of("the gradient of key", gradients.key, in.key, true);
  gradient_of("the gradient of value", gradients.value, in.value, true);
  check.that(!gradients.sinks || in.sinks, "the gradient of sinks is wanted, but there are none");
  if (gradients.sinks) gradient_of("the gradient of sinks", gradients.sinks, in.sinks, false);

  const std::vector<TensorView>& captures = in.score.parameters.captures;
  check.that(gradients.captures.empty() || gradients.captures.size() == captures.size(), "score has ", captures.size(),
             " captures, but ", gradients.captures.size(), " gradients were given");
  for (size_t n = 0; n < gradients.captures.size(); ++n) {
    const TensorView& gradient = gradients.captures[n];
    if (!gradient) continue;
    gradient_of("the gradient of a capture", gradient, captures[n], false);
    check.that(gradient.is_contiguous(), "the gradient of a capture must be contiguous");
  }
}

}  // namespace

void check_attention(const AttentionInputs& inputs) {
  const Checker check = checker_for(inputs);
  check_operands(check, inputs);
  check_sequences(check, inputs);
  check_options(check, inputs);
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  check_attention(inputs);
  const Checker check = checker_for(inputs);
  check.like("out", outputs.out, output_shape(inputs), inputs.query.dtype);
  check.writable("out", outputs.out, true);
  check.that(outputs.lse || !outputs.lse_residual, "lse_residual needs lse");
  for (const auto& [name, view] : {std::pair("lse", &outputs.lse), std::pair("max_scores", &outputs.max_scores),
                                   std::pair("lse_residual", &outputs.lse_residual)}) {
    if (!*view) continue;
    check_statistic(check, inputs, name, *view);
    check.writable(name, *view, false);
  }
  gpu::dispatch("attention", inputs.query.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::attention(*gpu, inputs, outputs, context);
    cpu::attention(inputs, outputs, context);
  });
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& saved,
                        const AttentionGradients& gradients, const Context& context) {
  check_attention(inputs);
  const Checker check = checker_for(inputs);
  check.like("out", saved.out, output_shape(inputs), inputs.query.dtype);
  check_statistic(check, inputs, "lse", saved.lse);
  if (saved.lse_residual) check_statistic(check, inputs, "lse_residual", saved.lse_residual);
  check_gradients(check, inputs, gradients);
  gpu::dispatch("attention", inputs.query.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::attention_backward(*gpu, inputs, saved, gradients, context);
    cpu::attention_backward(inputs, saved, gradients, context);
  });
}

std::string explain_attention(const AttentionInputs& inputs, const Context& context, bool with_lse) {
  check_attention(inputs);
  if (gpu::Gpu* gpu = gpu::gpu_for(inputs.query.device)) return gpu::explain_attention(*gpu, inputs, context);
  return cpu::explain_attention(inputs, context, with_lse);
}

}  // namespace tilewright
