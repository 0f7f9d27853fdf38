// What the attention kernels are told. The host includes this file too, after tensor_map.h.
#pragma once

namespace tw {

/// A tensor of rows, with steps in bytes. A row is made of runs of consecutive or evenly spaced elements.
struct RowTensor {
  char* data;
  int64_t batch_step;
  int64_t head_step;
  int64_t position_step;
  int64_t run_step;
  int64_t element_step;
  int32_t run_length;
  int32_t width;
};

/// int32 or int64, with steps in elements. Null if the argument was left out.
struct IndexTensor {
  const void* data;
  int64_t step;
  int64_t column_step;
  int32_t wide;
};

/// Numbers the tiles along the queries or the keys of all sequences. The host does not know packed lengths, so a
/// packed sequence's slots start at offset / tile + its index, which leaves room for all and needs no prefix sum.
struct TileAxis {
  int32_t packed;
  int32_t rows_per_position;
  int32_t tile;
  int32_t slots_per_sequence;  ///< Unless packed.
  int32_t slots;
};

inline constexpr int kFunctionWords = 96;
inline constexpr int kMaxCaptureGradients = 16;
/// The block size of the small kernels, and how many threads share a row in those that go by rows.
inline constexpr int kHelperThreads = 128;
inline constexpr int kRowThreads = 8;
/// How many steps the portable kernel for the keys' gradients judges at a time.
inline constexpr int kStepsAtOnce = 1024;

enum FaultWord : uint8_t {
  kBadOffsets,
  kBadLengths,
  kBadPage,
  kBadMaskIndex,
  kBadScoreIndex,
  kBadCachePlace,
  kBadCacheFactor,
  kBadBlockList
};

enum CaptureStep : uint8_t { kAddSums, kBoundSums };

struct AttentionArguments {
  RowTensor query, key, value, out, lse, lse_residual, max_scores;
  RowTensor grad_out, grad_lse, grad_query, grad_key, grad_value, delta;
  IndexTensor query_offsets, key_offsets, key_starts, key_lengths, page_table;
  const void* sinks;
  int64_t sink_step;
  void* grad_sinks;
  int64_t grad_sink_step;
  const int64_t* seed;
  const float* key_scale;
  const float* value_scale;
  volatile int32_t* faults;

  int32_t sequences;
  int32_t query_batches;
  int32_t query_heads;
  int32_t key_heads;
  int32_t query_positions;  ///< The size of dimension 2.
  int32_t key_batches;      ///< Or pages.
  int32_t key_positions;    ///< Or the page size.
  int32_t key_slots;        ///< The most that a sequence can have.
  float scale;
  float dropout_gain;
  uint32_t dropout_threshold;

  TileAxis rows, columns;
  int32_t tail_start;  ///< See `tail_order`.
  int32_t tail_heads;
  int64_t* row_summaries;
  int64_t* column_summaries;

  /// [sequence][key head]: whether its fp32 operands could not be split. If given, portable kernels take only those.
  int32_t* irregular;

  int32_t splits;
  float* partial_values;      ///< [row][split][width]
  float* partial_statistics;  ///< [row][split][maximum, sum]

  int64_t mask_words[kFunctionWords];
  int64_t score_words[kFunctionWords];
  void* capture_sums[kMaxCaptureGradients];  ///< fp64, or int64 in fixed point, which also needs the rest.
  int32_t* capture_bounds;
  int32_t capture_threads_log2;
  CaptureStep capture_step;
};

/// The fp16 parts of an fp32 tensor, as [row][high or low][padded width], and each row's scale.
struct SplitTensor {
  void* parts;
  float* scales;
};

struct HopperArguments {
  TensorMapWords query, key, value, grad_out;
  AttentionArguments attention;
  SplitTensor split_query, split_key, split_value, split_grad_out;
  int32_t work_items;
  int32_t resident_blocks;
  int32_t* items_taken;  ///< Zero at first. Null if there is a block for each item.
  float* query_sums;     ///< Zero at first.
};

struct RoundingArguments {
  const void* sums;
  void* to;
  int64_t count;
  const int32_t* bound;
  int32_t threads_log2;
};

}  // namespace tw
