// Attention with any mask and score change. Bad arguments throw std::invalid_argument before anything is written;
// an index that is out of range throws std::out_of_range.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tilewright/context.h"
#include "tilewright/expr.h"
#include "tilewright/gpu.h"
#include "tilewright/tensor.h"

namespace tilewright {

inline constexpr int kMaxHeadSize = 576;
inline constexpr int64_t kMaxSequenceLength = int64_t{1} << 30;

struct AttentionInputs {
  TensorView query;  ///< [B, Hq, L, E]
  TensorView key;    ///< [B or 1, Hk, S, E]; Hk divides Hq
  TensorView value;  ///< [B or 1, Hk, S, Ev]
  Function mask;
  Function score;
  std::optional<double> scale;  ///< 1 / sqrt(E) by default

  TensorView sinks;    ///< [Hq]: a logit that joins each row's denominator
  double dropout = 0;  ///< The chance that a probability is dropped
  TensorView seed;     ///< One int64; with (b, h, i, j) it decides what is dropped

  /// Packed sequences: [N + 1] positions along dimension 2 of a batch of one.
  TensorView query_offsets;
  TensorView key_offsets;
  /// [N]: of a sequence's key slots, only those in [start, length) exist.
  TensorView key_starts;
  TensorView key_lengths;
  /// [N, pages per sequence]. Keys and values are then [pages, Hk, page size, E]; keys may be [..., E / x, x].
  TensorView page_table;
  /// One float32 each, by which stored keys and values are multiplied. For FP8 caches.
  TensorView key_scale;
  TensorView value_scale;

  int key_splits = 0;            ///< How many parts of the keys are reduced separately; 0 chooses
  bool batch_invariant = false;  ///< A row's bits depend on neither its batch nor how its prompt was chunked
  bool deterministic = false;    ///< Gradients have the same bits on every run. Always so on a CPU

  /// For float32 on a card that has TF32. The framework's setting is heeded only on NVIDIA cards, and only if the call
  /// names none.
  std::optional<Precision> precision;
  Precision framework_precision = Precision::Ieee;
};

/// The statistics are optional, [B, Hq, L], and float32 (float64 for float64 inputs).
struct AttentionOutputs {
  TensorView out;  ///< [B, Hq, L, Ev] with last stride 1
  TensorView lse;
  TensorView max_scores;
  /// What rounding took from `lse`. Backward is accurate without it only while scores are small.
  TensorView lse_residual;
};

/// Each gradient has the shape and dtype of its tensor. Those of query, key and value have last stride 1.
struct AttentionGradients {
  TensorView out;  ///< Read
  TensorView lse;  ///< Read; optional

  TensorView query;
  TensorView key;
  TensorView value;
  TensorView delta;  ///< Shaped like lse: each row's sum of out times its gradient, less the gradient of lse
  TensorView sinks;  ///< Optional
  /// One per capture of the score, or none at all. Contiguous; left out where no gradient is wanted.
  std::vector<TensorView> captures;
};

/// Checks the inputs' shapes, dtypes and devices, so that a caller can size the outputs from them.
void check_attention(const AttentionInputs& inputs);

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context = {});

/// `saved` holds the `out`, the `lse` and perhaps the `lse_residual` that `attention` gave for these inputs.
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& saved,
                        const AttentionGradients& gradients, const Context& context = {});

/// Lines of "name: value" that say how `attention` would run.
std::string explain_attention(const AttentionInputs& inputs, const Context& context = {}, bool with_lse = false);

}  // namespace tilewright
