#include "expr/evaluate.h"

#include "core/error.h"
#include "core/scalar.h"

namespace tilewright::expr {
namespace {

Value truth(bool holds) { return {holds ? 1 : 0}; }

double real_result(Op op, double a, double b, double c) {
  switch (op) {
    case Op::RoundToFloat16: return round_to<Float16>(a);
    case Op::RoundToBFloat16: return round_to<BFloat16>(a);
    case Op::RoundToFloat32: return round_to<float>(a);
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Floor: return std::floor(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Exp2: return std::exp2(a);
    case Op::Log: return std::log(a);
    case Op::Log2: return std::log2(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Fmod: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Logistic: return a / (1 + std::exp(-b));
    case Op::Min: return a < b || std::isnan(a) ? a : b;
    case Op::Max: return a > b || std::isnan(a) ? a : b;
    case Op::MulAdd: return a * b + c;
    default: fail<std::logic_error>("operation ", static_cast<int>(op), " does not take floats");
  }
}

int64_t integer_result(Op op, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  if (is_wrap(op)) {
    const auto [low, high] = get_wrap_range(op);
    return (wrapping(x - static_cast<uint64_t>(low)) & (high - low)) + low;
  }
  switch (op) {
    case Op::ToInt: return a;
    case Op::Neg: return wrapping(0 - x);
    case Op::Abs: return a < 0 ? wrapping(0 - x) : a;
    case Op::Not: return ~a;
    case Op::WrapIndex: return std::max<int64_t>(0, std::min(a < 0 ? a + b : a, b - 1));
    case Op::Add: return wrapping(x + y);
    case Op::Sub: return wrapping(x - y);
    case Op::Mul: return wrapping(x * y);
    case Op::FloorDiv: return floor_divide(a, b);
    case Op::Mod: return modulo(a, b);
    case Op::Pow: return integer_power(a, b);
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::ShiftLeft: return shift_left(a, b);
    case Op::ShiftRight: return shift_right(a, b);
    default: fail<std::logic_error>("operation ", static_cast<int>(op), " does not take integers");
  }
}

}  // namespace

Value rounded(double x, Precision precision) {
  return Value::of(precision == Precision::Single ? static_cast<float>(x) : x);
}

Value evaluate(Op op, Type type, const std::array<Value, 3>& operands, Precision precision) {
  const auto& [a, b, c] = operands;
  const bool real = is_real(type);
  switch (op) {
    case Op::Select: return a.bits != 0 ? b : c;
    case Op::Equal: return truth(real ? a.real() == b.real() : a.bits == b.bits);
    case Op::Less: return truth(real ? a.real() < b.real() : a.bits < b.bits);
    case Op::LessEqual: return truth(real ? a.real() <= b.real() : a.bits <= b.bits);
    case Op::ToDouble: return real ? a : Value::of(static_cast<double>(a.bits));
    case Op::ToFloat:
      if (real) return rounded(a.real(), precision);
      return Value::of(precision == Precision::Single ? static_cast<float>(a.bits) : static_cast<double>(a.bits));
    default: break;
  }
  if (op == Op::Not && type == Type::Bool) return truth(a.bits == 0);
  if (!real) return {integer_result(op, a.bits, b.bits)};
  if (op == Op::ToInt) return {saturate_to_int(a.real())};
  return rounded(real_result(op, a.real(), b.real(), c.real()), type == Type::Double ? Precision::Double : precision);
}

std::vector<Value> evaluate(const Program& program, const Parameters& parameters, const LeafReader& read_leaf,
                            Precision precision) {
  std::vector<Value> values(program.nodes.size());
  for (size_t n = 0; n < values.size(); ++n) {
    const Node& node = program.nodes[n];
    const int count = arity(node.op);
    std::array<Value, 3> operands{};
    for (int k = 0; k < count; ++k) operands[k] = values[node.operands[k]];
    if (node.op > Op::Load) {
      values[n] = evaluate(node.op, program.nodes[node.operands[count - 1]].type, operands, precision);
      continue;
    }
    Value value;
    if (node.op != Op::Load) {
      const bool given = node.op == Op::Input || node.op == Op::RowTerm || node.op == Op::ColumnTerm;
      value = given ? read_leaf(node) : fixed_value(node, parameters);
    } else if (const TensorView& tensor = parameters.captures[node.slot]; tensor.numel() > 0) {
      const int64_t offset = operands[0].bits;
      value = is_real(node.type) ? Value::of(read_float(tensor, offset)) : Value{read_int(tensor, offset)};
    }
    if (node.type == Type::Bool) value = truth(value.bits != 0);
    values[n] = node.type == Type::Float ? rounded(value.real(), precision) : value;
  }
  return values;
}

}  // namespace tilewright::expr
