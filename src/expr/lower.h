// From a user's function to the programs that kernels run.
#pragma once

#include <span>

#include "expr/hoist.h"
#include "expr/ranges.h"

namespace tilewright::expr {

/// What a kernel needs of a function, and so which outputs the lowered program has.
enum class Purpose : uint8_t {
  Value,         ///< The value.
  CheckedValue,  ///< The value, and whether a fault spoiled it.
  Derivative,    ///< The value, and its derivative by the scaled product.
  /// For each load from a wanted capture, in the order of `differentiated_loads`: Upstream times the derivative by the
  /// element loaded, and that element's offset in a contiguous tensor of the capture's shape.
  CaptureGradients,
};

/// The result has no Subscript, and its Score is the unscaled product.
Program lower(const Program& function, Purpose purpose, Heads heads, std::span<const int> wanted_captures = {});

/// Removes WrapToInt32 and RoundToFloat32 from a lowered program, for a call that computes in int32 and fp32.
Program remove_32_bit_narrowing(const Program& program);

/// The score change that kernels must run. They take maxima before they scale, so for anything but an ordinary
/// positive scale this is a function even if `score` is none.
const Function& score_change(const Function& score, double scale);
const Function& score_change(Function&& score, double scale) = delete;

/// Of the program for Purpose::CheckedValue. Every other purpose computes a subset of its integers.
const RangeAnalysis& ranges_of(const Function& function, Heads heads);

/// The positions of the function's loads from these captures.
std::vector<int> differentiated_loads(const Program& function, std::span<const int> wanted_captures);

}  // namespace tilewright::expr
