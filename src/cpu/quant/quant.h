#pragma once

#include <string_view>

#include "core/quantize.h"

namespace tilewright::cpu {

void quantize(const QuantizeJob& job, const Context& context);
void dequantize(const Weights& codes, const TensorView& out, const Context& context);

/// What one instruction set provides. Rows are numbered through all the matrices.
struct QuantKernels {
  std::string_view name;
  /// `input` holds these rows, `step` bytes apart, if a gate or a norm has made them. Otherwise it is null.
  void (*quantize)(const QuantizeJob& job, int64_t first, int64_t end, const char* input, int64_t step);
  void (*dequantize)(const Weights& codes, const TensorView& out, int64_t first, int64_t end);
};

}  // namespace tilewright::cpu
