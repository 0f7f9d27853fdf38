#include "ops/quantization.h"

#include <array>
#include <bit>

#include "core/scalar.h"

namespace tilewright::ops {
namespace {

/// Names a part in messages, which are built only if a check fails.
struct Part {
  std::string_view part;
  std::string_view of;
};

std::string to_text(const Part& name) { return concat("the ", name.part, " of ", name.of); }

void check_part(const Checker& check, const Part& name, const TensorView& view, std::span<const int64_t> shape,
                Device device) {
  check.that(view.device == device, name, " are on ", view.device, ", but its codes are on ", device);
  check.that(std::ranges::equal(view.shape(), shape), name, " must have shape ", shape, ", but have ", view);
}

}  // namespace

void check_codes(const Checker& check, std::string_view name, const Weights& matrices) {
  const TensorView& codes = matrices.values;
  const Quantization& q = matrices.quantization;
  check.tensor(name, codes, 3);
  if (matrices.is_packed()) {
    check.that(codes.dtype == DType::UInt8 || codes.dtype == DType::Int8, name,
               " holds 4-bit codes, so it must have dtype uint8 or int8, but has ", codes.dtype);
  } else {
    check.that(is_float8(codes.dtype) || codes.dtype == DType::Int8 || (codes.dtype == DType::UInt8 && q.offsets), name,
               " holds codes, so it must have an FP8 dtype or int8, or with offsets uint8, but has ", codes.dtype);
  }
  check.that(matrices.along_depth() || codes.numel() == 0, name, " holds codes, so it must have last stride 1");
  check.that(q.block_rows >= 1 && q.block_depth >= 0, name, " has blocks of ", q.block_rows, " x ", q.block_depth);
  check.that(q.scales || !q.offsets, name, " has offsets, but no scales");
  if (q.scales) {
    check.that(!matrices.is_packed() || (matrices.depth() % matrices.group() == 0 && q.block_depth % 2 == 0), name,
               " has a ragged group: its ", matrices.depth(), " features are not whole groups of ", matrices.group());
    const std::array shape{matrices.experts(), ceil_div(matrices.columns(), q.block_rows),
                           q.block_depth == 0 ? 1 : ceil_div(matrices.depth(), q.block_depth)};
    check_part(check, {"scales", name}, q.scales, shape, codes.device);
    const DType dtype = q.scales.dtype;
    const bool wide = dtype >= DType::Float16 && dtype <= DType::Float32;
    check.that(wide || dtype == DType::Float8E4M3 || dtype == DType::UInt8, Part{"scales", name},
               " must have dtype float32, bfloat16, float16, float8_e4m3fn or uint8 (e8m0), but have ", dtype);
    if (q.offsets) {
      check_part(check, {"offsets", name}, q.offsets, shape, codes.device);
      check.that(wide && q.offsets.dtype == dtype, Part{"scales and offsets", name},
                 " must share float32, bfloat16 or float16, but have ", dtype, " and ", q.offsets.dtype);
    }
  }
  if (q.row_scales) {
    check_part(check, {"row scales", name}, q.row_scales, codes.shape().first(2), codes.device);
    check.that(q.row_scales.dtype == DType::Float32, Part{"row scales", name}, " must have dtype float32, but have ",
               q.row_scales.dtype);
  }
}

void check_quantized_weights(const Checker& check, std::string_view name, const Weights& weights) {
  check_codes(check, name, weights);
  const Quantization& q = weights.quantization;
  check.that(weights.values.dtype != DType::Float8E5M2, name, " has dtype float8_e5m2, which only activations can");
  check.that(!q.offsets || !is_float8(weights.values.dtype), name, " has offsets, which FP8 weights cannot");
  check.that(!weights.is_packed() || (q.scales && weights.depth() % 16 == 0), name,
             " holds 4-bit codes, so it needs scales and a multiple of 16 features, but has ", weights.depth());
  const int64_t group = weights.group();
  check.that(!q.scales || group >= weights.depth() || (group >= 16 && std::has_single_bit<uint64_t>(group)), name,
             " has groups of ", group, "; they must be a power of two from 16, or whole rows");
}

TensorView as_matrices(TensorView matrix) {
  if (matrix.rank != 2) return matrix;
  matrix.rank = 3;
  matrix.sizes = {1, matrix.sizes[0], matrix.sizes[1]};
  matrix.strides = {0, matrix.strides[0], matrix.strides[1]};
  return matrix;
}

}  // namespace tilewright::ops
