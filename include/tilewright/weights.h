#pragma once

#include <bit>
#include <cstdint>

#include "tilewright/tensor.h"

namespace tilewright {

/// Two 4-bit codes share a byte, with the even depth in its low half. Int4 is two's complement, and Float4 is e2m1.
enum class Packing : uint8_t { None, Int4, UInt4, Float4 };

/// What a matrix's codes stand for: `(code * scale + offset) * row_scale`. Each part is optional, and has any strides.
struct Quantization {
  Packing packing = Packing::None;
  /// [matrices, rows / block_rows, depth / block_depth], rounded up: float32, bfloat16, float16 or float8_e4m3fn.
  /// A uint8 `b` is e8m0, and means 2^(b - 127).
  TensorView scales;
  TensorView offsets;     ///< Like `scales`
  TensorView row_scales;  ///< [matrices, rows] of float32
  int64_t block_rows = 1;
  int64_t block_depth = 0;  ///< 0 is the whole depth.
};

/// One matrix per expert, each of which maps `depth` inputs to `columns` outputs. They are read as they are stored.
struct Weights {
  /// [experts, columns, depth], with stride 1 in either of the last two dimensions. Codes have stride 1 in the last,
  /// and are FP8, int8, uint8 with offsets, or bytes of two packed codes.
  TensorView values;
  Quantization quantization = {};

  [[nodiscard]] bool is_quantized() const { return size_of(values.dtype) == 1; }
  [[nodiscard]] bool is_packed() const { return quantization.packing != Packing::None; }
  [[nodiscard]] int64_t experts() const { return values.sizes[0]; }
  [[nodiscard]] int64_t columns() const { return values.sizes[1]; }
  [[nodiscard]] int64_t depth() const { return values.sizes[2] * (is_packed() ? 2 : 1); }
  /// How many consecutive depths share a scale.
  [[nodiscard]] int64_t group() const {
    return quantization.block_depth > 0 ? quantization.block_depth : (depth() > 0 ? depth() : 1);
  }
  /// A depth's group is the depth shifted by this, in weights that products take.
  [[nodiscard]] int group_shift() const {
    return group() >= depth() ? 30 : std::countr_zero(static_cast<uint64_t>(group()));
  }
  /// Whether one output's weights are consecutive, as in a linear layer of PyTorch.
  [[nodiscard]] bool along_depth() const { return values.strides[2] == 1 || values.sizes[2] <= 1; }
};

}  // namespace tilewright
