// What one instruction set provides for the rows engine.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/row_jobs.h"

namespace tilewright::cpu {

/// One task's share of a job.
struct Range {
  int64_t begin;
  int64_t end;
};

/// Element-wise work and rotary are dealt out in pieces of a row, of this many elements.
inline constexpr int kPiece = 1024;
/// Buffers of a row's length are padded to a multiple of this.
inline constexpr int kRowPadding = 32;

/// A weight's gradient is summed over parts of the rows, whose number follows from the shapes alone.
struct WeightSums {
  int64_t parts;
  int64_t rows_per_part;
  void* sums;  ///< A padded row for each part; null if the gradient is not wanted.
};

struct RowKernels {
  std::string_view name;
  void (*gated)(const GatedJob& job, Range pieces);
  void (*norm)(const NormJob& job, Range rows);
  void (*norm_backward)(const NormJob& job, const WeightSums& weight, Range parts);
  void (*finish_weight_gradient)(const NormJob& job, const WeightSums& weight);
  void (*rotary)(const RotaryJob& job, Range pieces);
};

}  // namespace tilewright::cpu
