#include "expr/emit.h"

#include <array>
#include <bit>

#include "core/error.h"
#include "core/scalar.h"
#include "expr/definition.h"

namespace tilewright::expr {
namespace {

int64_t float_word(double value) { return std::bit_cast<int32_t>(static_cast<float>(value)); }

/// Words are the integers, the floats, and then each capture's address, sizes and strides.
size_t first_word(const Parameters& parameters, int capture) {
  size_t word = parameters.ints.size() + parameters.floats.size();
  for (int n = 0; n < capture; ++n) word += 1 + 2 * parameters.captures[n].rank;
  return word;
}

/// With $0 to $2 for the operands, and $T for the result's type.
std::string_view pattern_of(const Node& node, bool approximate) {
  const bool real = is_real(node.type);
  approximate = approximate && node.type == Type::Float;
  switch (node.op) {
    case Op::ToInt: return "op::to_int<$T>($0)";
    case Op::ToFloat:
    case Op::ToDouble: return "static_cast<$T>($0)";
    case Op::WrapToUInt8: return "static_cast<uint8_t>($0)";
    case Op::WrapToInt8: return "static_cast<int8_t>($0)";
    case Op::WrapToInt16: return "static_cast<int16_t>($0)";
    case Op::WrapToInt32: return "static_cast<int32_t>($0)";
    case Op::RoundToFloat16: return "to_float(from_float<Float16>($0))";
    case Op::RoundToBFloat16: return "to_float(from_float<BFloat16>($0))";
    case Op::RoundToFloat32: return "$0";
    case Op::Neg: return "op::negate($0)";
    case Op::Abs: return "op::absolute($0)";
    case Op::Not: return "op::invert($0)";
    case Op::Floor: return "floor($0)";
    case Op::Round: return "round_even($0)";
    case Op::Sqrt: return "sqrt($0)";
    case Op::Exp: return approximate ? "op::fast_exp($0)" : "exp($0)";
    case Op::Exp2: return approximate ? "fast_exp2($0)" : "exp2($0)";
    case Op::Log: return "log($0)";
    case Op::Log2: return "log2($0)";
    case Op::Sin: return "sin($0)";
    case Op::Cos: return "cos($0)";
    case Op::Tanh: return approximate ? "fast_tanh($0)" : "tanh($0)";
    case Op::Erf: return "erf($0)";
    case Op::WrapIndex: return "op::wrap_index($0, $1)";
    case Op::Add: return real ? "$0 + $1" : "op::add($0, $1)";
    case Op::Sub: return real ? "$0 - $1" : "op::sub($0, $1)";
    case Op::Mul: return real ? "$0 * $1" : "op::mul($0, $1)";
    case Op::Div: return "$0 / $1";
    case Op::FloorDiv: return "op::floor_divide($0, $1)";
    case Op::Mod: return "op::modulo($0, $1)";
    case Op::Fmod: return "op::fmod($0, $1)";
    case Op::Pow: return "op::power($0, $1)";
    case Op::Logistic: return approximate ? "fast_divide($0, 1 + op::fast_exp(-$1))" : "$0 / (1 + exp(-$1))";
    case Op::Min: return "minimum($0, $1)";
    case Op::Max: return "maximum($0, $1)";
    case Op::And: return "$0 & $1";
    case Op::Or: return "$0 | $1";
    case Op::Xor: return "$0 ^ $1";
    case Op::ShiftLeft: return "op::shift_left($0, $1)";
    case Op::ShiftRight: return "op::shift_right($0, $1)";
    case Op::Equal: return "$0 == $1";
    case Op::Less: return "$0 < $1";
    case Op::LessEqual: return "$0 <= $1";
    case Op::Select: return "$0 ? $1 : $2";
    case Op::MulAdd: return "fma($0, $1, $2)";
    default: fail<std::logic_error>("operation ", static_cast<int>(node.op), " has no source form");
  }
}

std::string value_of(const Node& node, std::string_view type, const EmitOptions& options) {
  static constexpr std::array<std::string_view, kInputCount> kInputs = {
      "score", "upstream", "scale", "batch", "head", "row", "column", "query_length", "key_length"};
  const Parameters& parameters = options.parameters;
  const auto from = [&](const auto&... word) { return concat("from_word<", type, ">(", word..., ")"); };
  const auto capture_word = [&](size_t index) {
    return concat("words[", first_word(parameters, node.slot) + index, "]");
  };
  switch (node.op) {
    case Op::Constant:
      return from("Word(", static_cast<uint64_t>(node.type == Type::Float ? float_word(node.real()) : node.bits),
                  "ULL)");
    case Op::Input: return concat("in.", kInputs.at(node.slot));
    case Op::Parameter: return from("words[", node.slot + (is_real(node.type) ? parameters.ints.size() : 0), "]");
    case Op::Size: return from(capture_word(1 + node.dim));
    case Op::Stride: return from(capture_word(1 + parameters.captures[node.slot].rank + node.dim));
    case Op::RowTerm: return from("rows[", node.slot, "]");
    case Op::ColumnTerm: return from("columns[", node.slot, "]");
    case Op::Load: {
      const TensorView& capture = parameters.captures[node.slot];
      if (capture.device != options.device) return from(capture_word(0));
      return concat("op::load<", type, ", ", device_type_name(capture.dtype), ">(", capture_word(0), ", v",
                    node.operands[0], ")");
    }
    default: break;
  }
  std::string text;
  const std::string_view pattern = pattern_of(node, options.approximate);
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '$') {
      text += pattern[at];
    } else {
      const char which = pattern[++at];
      text += which == 'T' ? std::string(type) : concat("v", node.operands.at(which - '0'));
    }
  }
  return text;
}

}  // namespace

std::string_view device_type_name(DType dtype) {
  static constexpr std::array kNames = {"uint8_t",  "uint8_t",    "int8_t",         "int16_t",    "int32_t",
                                        "int64_t",  "Float8E4M3", "Float8E4M3Fnuz", "Float8E5M2", "Float16",
                                        "BFloat16", "float",      "double"};
  return kNames.at(static_cast<size_t>(dtype));
}

bool is_wide(const Node& node, const EmitOptions& options) {
  if (node.type == Type::Double) return true;
  if (node.type != Type::Int || options.wide) return node.type == Type::Int;
  const Program* terms =
      node.op == Op::RowTerm ? options.rows : (node.op == Op::ColumnTerm ? options.columns : nullptr);
  const Node& source = terms != nullptr ? terms->output(node.slot) : node;
  return source.op == Op::Load && options.parameters.captures[source.slot].dtype == DType::Int64;
}

std::string emit(const Program& program, std::string_view name, const EmitOptions& options) {
  const std::array<std::string_view, 4> types = {"bool", "int32_t", "float", "double"};
  std::string text =
      concat("  static TW_DEVICE void ", name,
             "(const Inputs& in, const Word* words, const Word* rows, const Word* columns, Word* out) {\n");
  for (size_t n = 0; n < program.nodes.size(); ++n) {
    const Node& node = program.nodes[n];
    const std::string_view type =
        node.type == Type::Int && is_wide(node, options) ? "int64_t" : types.at(static_cast<size_t>(node.type));
    text += concat("    const ", type, " v", n, " = ", value_of(node, type, options), ";\n");
  }
  for (size_t n = 0; n < program.outputs.size(); ++n)
    text += concat("    out[", n, "] = to_word(v", program.outputs[n], ");\n");
  return text + "  }\n";
}

std::vector<int64_t> parameter_words(const Function& function, Device device, const void* readable) {
  if (!function) return {};
  const Parameters& parameters = function.parameters;
  std::vector<int64_t> words = parameters.ints;
  for (const double value : parameters.floats) words.push_back(float_word(value));
  for (const TensorView& capture : parameters.captures) {
    const bool empty = capture.numel() == 0;
    if (capture.device != device) {
      words.push_back(is_floating(capture.dtype) ? float_word(read_float(capture, 0)) : read_int(capture, 0));
    } else {
      words.push_back(std::bit_cast<int64_t>(empty ? readable : capture.data));
    }
    words.insert(words.end(), capture.shape().begin(), capture.shape().end());
    for (int d = 0; d < capture.rank; ++d) words.push_back(empty ? 0 : capture.strides[d]);
  }
  for (const Node& node : function.definition->double_nodes()) {
    if (node.op == Op::Parameter) {
      words[parameters.ints.size() + node.slot] = std::bit_cast<int64_t>(parameters.floats[node.slot]);
    } else if (node.op == Op::Load && parameters.captures[node.slot].device != device) {
      words[first_word(parameters, node.slot)] = std::bit_cast<int64_t>(read_float(parameters.captures[node.slot], 0));
    }
  }
  return words;
}

}  // namespace tilewright::expr
