// The rows engine's operations after validation, as every backend receives them. None is empty.
#pragma once

#include "core/row_layout.h"
#include "tilewright/expr.h"

namespace tilewright {

struct GatedJob {
  /// The backward pass writes the input's gradient to kOut.
  enum Operand : uint8_t { kOut, kInput, kUp, kGradOut, kGradUp, kOperands };
  enum class Form : uint8_t {
    Unary,    ///< function(input)
    Product,  ///< function(input) * up
    General,  ///< function(input, up)
  };

  RowLayout layout;
  Function function;
  Form form;
  bool backward;
};

struct NormJob {
  /// The backward pass writes the input's gradient to kOut, and finds the sum's gradient in kResidual.
  enum Operand : uint8_t { kOut, kInput, kResidual, kSum, kInverseRms, kGradOut, kOperands };

  RowLayout layout;
  TensorView weight;
  double eps;
  bool unit_offset;
  bool backward;
  TensorView grad_weight;
};

/// `first * cos - second * sin * sign`, and `second * second_cos + first * second_sin * sign`.
struct RotaryJob {
  enum Operand : uint8_t {
    kOutFirst,
    kOutSecond,
    kFirst,
    kSecond,
    kCos,
    kSin,
    kSecondCos,  ///< These two only with full tables.
    kSecondSin,
    kOutRest,
    kRest,
    kOperands
  };

  RowLayout layout;
  int64_t rest;  ///< How many elements are copied from kRest to kOutRest.
  bool inverse;

  [[nodiscard]] bool has_full_tables() const { return layout.operands[kSecondCos].data != nullptr; }

  /// Whether each pair lies side by side in dense rows, both in and out.
  [[nodiscard]] bool is_interleaved() const {
    const auto alternates = [&](Operand first, Operand second) {
      const RowLayout::Operand& a = layout.operands[first];
      const RowLayout::Operand& b = layout.operands[second];
      const int64_t size = size_of(a.dtype);
      return b.data == a.data + size && a.element_step == 2 * size && b.element_step == 2 * size && a.steps == b.steps;
    };
    return alternates(kFirst, kSecond) && alternates(kOutFirst, kOutSecond);
  }
};

}  // namespace tilewright
