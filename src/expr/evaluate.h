// What each operation means, one scalar at a time. Backends must agree with this.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "expr/program.h"

namespace tilewright::expr {

enum class Precision : uint8_t { Single, Double };

/// An integer, a bool as 0 or 1, or the bits of a double.
struct Value {
  int64_t bits = 0;

  static Value of(double real) { return {std::bit_cast<int64_t>(real)}; }
  [[nodiscard]] double real() const { return std::bit_cast<double>(bits); }
};

constexpr int64_t wrapping(uint64_t bits) { return static_cast<int64_t>(bits); }

constexpr int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return wrapping(0 - static_cast<uint64_t>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

constexpr int64_t modulo(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

constexpr int64_t shift_left(int64_t a, int64_t bits) {
  return bits < 0 || bits > 63 ? 0 : wrapping(static_cast<uint64_t>(a) << bits);
}

constexpr int64_t shift_right(int64_t a, int64_t bits) { return a >> (bits < 0 || bits > 63 ? 63 : bits); }

/// The range of the dtype that a wrap operation names. Its size is a power of two.
constexpr std::pair<int64_t, int64_t> get_wrap_range(Op op) {
  if (op == Op::WrapToUInt8) return {0, 255};
  const int value_bits = op == Op::WrapToInt8 ? 7 : (op == Op::WrapToInt16 ? 15 : 31);
  return {-(int64_t{1} << value_bits), (int64_t{1} << value_bits) - 1};
}

constexpr int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto rest = static_cast<uint64_t>(exponent); rest != 0; rest >>= 1, square *= square) {
    if ((rest & 1) != 0) result *= square;
  }
  return wrapping(result);
}

inline int64_t saturate_to_int(double x) {
  if (std::isnan(x)) return 0;
  if (x >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(x, -0x1p63));
}

Value rounded(double x, Precision precision);

/// `type` is that of the last operand. `precision` applies to Float, and not to Double.
/// Not for leaves, Load or Subscript.
Value evaluate(Op op, Type type, const std::array<Value, 3>& operands, Precision precision);

/// Gives the value of an Input, RowTerm or ColumnTerm node.
using LeafReader = std::function<Value(const Node&)>;

/// The value of every node of a lowered program. Captures must be in host memory if the program loads from them.
std::vector<Value> evaluate(const Program& program, const Parameters& parameters, const LeafReader& read_leaf,
                            Precision precision);

/// The value of a Constant, Parameter, Size or Stride node.
inline Value fixed_value(const Node& node, const Parameters& parameters) {
  switch (node.op) {
    case Op::Parameter:
      return is_real(node.type) ? Value::of(parameters.floats[node.slot]) : Value{parameters.ints[node.slot]};
    case Op::Size: return {parameters.captures[node.slot].sizes[node.dim]};
    case Op::Stride: return {parameters.captures[node.slot].strides[node.dim]};
    default: return {node.bits};
  }
}

}  // namespace tilewright::expr
