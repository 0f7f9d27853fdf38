#pragma once

#include "ops/checker.h"
#include "tilewright/weights.h"

namespace tilewright::ops {

/// Whether anything says that values are codes.
inline bool is_described(const Quantization& q) {
  return q.packing != Packing::None || q.scales || q.offsets || q.row_scales;
}

/// Codes, and the shapes and dtypes of all that goes with them.
void check_codes(const Checker& check, std::string_view name, const Weights& matrices);

/// The same, and that products can read them.
void check_quantized_weights(const Checker& check, std::string_view name, const Weights& weights);

/// [rows, depth] as [1, rows, depth].
TensorView as_matrices(TensorView matrix);

}  // namespace tilewright::ops
