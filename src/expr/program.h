// The form that every pass reads and writes: typed SSA nodes in evaluation order.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "tilewright/expr.h"

namespace tilewright::expr {

constexpr bool is_real(Type type) { return type >= Type::Float; }

enum class Op : uint8_t {
  // Leaves. `slot` says which input, parameter, term or capture.
  Constant,
  Input,
  Parameter,  // Of the node's type.
  Size,       // Of dimension `dim` of a capture.
  Stride,
  RowTerm,  // Results of the programs that hoisting splits off.
  ColumnTerm,

  // One operand.
  Load,  // The element of a capture at an offset.
  ToInt,
  ToFloat,
  ToDouble,
  WrapToUInt8,  // An integer's low bits, as the named dtype reads them.
  WrapToInt8,
  WrapToInt16,
  WrapToInt32,
  RoundToFloat16,  // The value of the named dtype that is nearest to a Float.
  RoundToBFloat16,
  RoundToFloat32,
  Neg,
  Abs,
  Not,
  Floor,
  Round,
  Sqrt,
  Exp,
  Exp2,
  Log,
  Log2,
  Sin,
  Cos,
  Tanh,
  Erf,

  // Two operands, of one type.
  Subscript,  // (offset, index): the offset after indexing dimension `dim` of a capture. Gone after lowering.
  WrapIndex,  // (index, size): a negative index wraps, and the result is clamped into the dimension.
  Add,
  Sub,
  Mul,
  Div,       // Floats.
  FloorDiv,  // Integers. Like Mod, it gives 0 for a zero divisor.
  Mod,
  Fmod,  // Floats. The exact remainder, with the sign of the dividend.
  Pow,
  Logistic,  // (a, x): a / (1 + exp(-x)).
  Min,       // A NaN in either operand gives NaN.
  Max,
  And,
  Or,
  Xor,
  ShiftLeft,  // A count outside [0, 63] shifts everything out.
  ShiftRight,
  Equal,
  Less,
  LessEqual,

  // Three operands.
  Select,
  MulAdd,  // May round once or twice.
};

constexpr int arity(Op op) {
  if (op < Op::Load) return 0;
  if (op < Op::Subscript) return 1;
  return op < Op::Select ? 2 : 3;
}

constexpr bool is_wrap(Op op) { return op >= Op::WrapToUInt8 && op <= Op::WrapToInt32; }
constexpr bool is_narrowing_round(Op op) { return op >= Op::RoundToFloat16 && op <= Op::RoundToFloat32; }

enum class Input : uint8_t {
  Score,     // The scaled product. After lowering, the unscaled one.
  Upstream,  // The gradient of the changed score.
  Scale,
  Batch,
  Head,
  Row,
  Column,
  QueryLength,
  KeyLength,
};
inline constexpr int kInputCount = 9;

constexpr Type type_of(Input input) { return input <= Input::Scale ? Type::Float : Type::Int; }

struct Node {
  Op op = Op::Constant;
  Type type = Type::Bool;
  uint8_t dim = 0;
  int32_t slot = 0;
  std::array<int32_t, 3> operands = {-1, -1, -1};
  int64_t bits = 0;  // A constant: the integer, 0 or 1, or the bits of a double.

  [[nodiscard]] double real() const { return std::bit_cast<double>(bits); }
  [[nodiscard]] bool is(Input input) const { return op == Op::Input && slot == static_cast<int>(input); }
  bool operator==(const Node&) const = default;
};

/// Holds no dead nodes.
struct Program {
  std::vector<Node> nodes;
  std::vector<int32_t> outputs;

  [[nodiscard]] const Node& output(size_t index) const { return nodes[outputs[index]]; }

  [[nodiscard]] bool reads(Input input) const {
    for (const Node& node : nodes) {
      if (node.is(input)) return true;
    }
    return false;
  }
};

}  // namespace tilewright::expr
