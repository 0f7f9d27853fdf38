#include "expr/decode.h"

#include <algorithm>
#include <charconv>
#include <string>
#include <unordered_map>

#include "core/error.h"
#include "core/fork_safety.h"
#include "expr/gate.h"
#include "expr/graph.h"

namespace tilewright::expr {
namespace {

template <class T>
using Table = std::unordered_map<std::string_view, T>;

const Table<Input>& inputs() {
  static const Table<Input> table = {{"b", Input::Batch},
                                     {"h", Input::Head},
                                     {"i", Input::Row},
                                     {"j", Input::Column},
                                     {"query_length", Input::QueryLength},
                                     {"key_length", Input::KeyLength}};
  return table;
}

namespace tw = tilewright;

template <Op Narrowing>
Expr narrow(Expr x) {
  const Expr operand = is_wrap(Narrowing) ? to_int(x) : to_float(x);
  return Graph::apply(Narrowing, operand.type(), {operand});
}

// clang-format off
const Table<Expr (*)(Expr)>& unary_operations() {
  static const Table<Expr (*)(Expr)> table = {
      {"neg", tw::operator-}, {"not", tw::operator~}, {"abs", tw::abs}, {"sign", tw::sign},
      {"to_bool", tw::to_bool}, {"to_int", tw::to_int}, {"to_float", tw::to_float}, {"to_double", tw::to_double},
      {"wrap_uint8", narrow<Op::WrapToUInt8>}, {"wrap_int8", narrow<Op::WrapToInt8>},
      {"wrap_int16", narrow<Op::WrapToInt16>}, {"wrap_int32", narrow<Op::WrapToInt32>},
      {"round_float16", narrow<Op::RoundToFloat16>}, {"round_bfloat16", narrow<Op::RoundToBFloat16>},
      {"round_float32", narrow<Op::RoundToFloat32>},
      {"floor", tw::floor}, {"ceil", tw::ceil}, {"trunc", tw::trunc}, {"round", tw::round},
      {"sqrt", tw::sqrt}, {"rsqrt", tw::rsqrt}, {"reciprocal", [](Expr x) { return 1.0 / x; }},
      {"exp", tw::exp}, {"exp2", tw::exp2}, {"expm1", tw::expm1},
      {"log", tw::log}, {"log2", tw::log2}, {"log1p", tw::log1p},
      {"sin", tw::sin}, {"cos", tw::cos}, {"tanh", tw::tanh}, {"erf", tw::erf},
      {"sigmoid", tw::sigmoid}, {"softplus", tw::softplus},
      {"relu", tw::relu}, {"silu", tw::silu}, {"gelu", tw::gelu}, {"gelu_tanh", tw::gelu_tanh}};
  return table;
}

const Table<Expr (*)(Expr, Expr)>& binary_operations() {
  static const Table<Expr (*)(Expr, Expr)> table = {
      {"add", tw::operator+}, {"sub", tw::operator-}, {"mul", tw::operator*}, {"div", tw::operator/},
      {"floor_div", tw::floor_div}, {"mod", tw::operator%}, {"trunc_div", tw::trunc_div}, {"fmod", tw::fmod},
      {"pow", tw::pow}, {"min", tw::min}, {"max", tw::max},
      {"eq", tw::operator==}, {"ne", tw::operator!=},
      {"lt", tw::operator<}, {"le", tw::operator<=}, {"gt", tw::operator>}, {"ge", tw::operator>=},
      {"and", tw::operator&}, {"or", tw::operator|}, {"xor", tw::operator^},
      {"shl", tw::operator<<}, {"shr", tw::operator>>}};
  return table;
}
// clang-format on

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

class Decoder {
 public:
  explicit Decoder(Role role) : role_(role), score_(graph_.input(Input::Score)) {}

  std::shared_ptr<const Definition> run(std::string_view text) {
    do {
      require(entries_.size() < kMaxOperations, name_of(role_), " has more than ", kMaxOperations, " operations");
      instruction_ = words_ = take_until(text, ';');
      const Entry entry = read_instruction();
      expect(words_.empty(), "has too many operands");
      entries_.push_back(entry);
    } while (!text.empty());
    expect(entries_.back().capture < 0, "is a tensor, which cannot be the result");
    return define(graph_, entries_.back().value, signature_, role_);
  }

 private:
  struct Entry {
    Expr value;
    int capture = -1;
    Type element_type = Type::Bool;  ///< What a load from the capture gives.
  };

  void expect(bool condition, std::string_view complaint) const {
    require(condition, name_of(role_), ": instruction ", entries_.size(), " \"", instruction_, "\" ", complaint);
  }

  template <class Number>
  Number number() {
    const std::string_view word = take_until(words_, ' ');
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    expect(error == std::errc{} && end == word.data() + word.size(), "lacks a number");
    return value;
  }

  const Entry& earlier() {
    const auto distance = number<size_t>();
    expect(distance >= 1 && distance <= entries_.size(), "refers to an instruction that does not exist");
    return entries_[entries_.size() - distance];
  }

  Expr operand() {
    const Entry& entry = earlier();
    expect(entry.capture < 0, "uses a tensor without indexing it");
    return entry.value;
  }

  Entry read_tensor() {
    static const Table<Type> kinds = {
        {"bool", Type::Bool}, {"int", Type::Int}, {"float", Type::Float}, {"double", Type::Double}};
    const auto kind = kinds.find(take_until(words_, ' '));
    const auto rank = number<int>();
    expect(kind != kinds.end() && rank >= 0 && rank <= kMaxRank, "needs a kind and a rank of at most 8");
    signature_.captures.push_back({std::min(kind->second, Type::Float), rank});
    return {0, static_cast<int>(signature_.captures.size()) - 1, kind->second};
  }

  Expr read_load() {
    const Entry& tensor = earlier();
    expect(tensor.capture >= 0, "loads from something that is not a tensor");
    const int rank = signature_.captures[tensor.capture].rank;
    std::vector<Expr> indices;
    while (std::ssize(indices) < rank) indices.push_back(operand());
    return graph_.load(tensor.capture, tensor.element_type, indices);
  }

  /// Literals join the graph at once, so that a division of one by another faults at run time like any other.
  Expr constant(Expr literal) { return graph_.adopt(literal); }

  Entry read_instruction() {
    const std::string_view name = take_until(words_, ' ');
    if (const auto input = inputs().find(name); input != inputs().end()) return {graph_.input(input->second)};
    if (const auto op = unary_operations().find(name); op != unary_operations().end()) return {op->second(operand())};
    if (const auto op = binary_operations().find(name); op != binary_operations().end()) {
      const Expr left = operand();
      return {op->second(left, operand())};
    }
    if (role_ == Role::Gate && (name == "g" || name == "u")) return {graph_.input(name == "g" ? kGateInput : kUpInput)};
    if (name == "score") return {score_};
    if (name == "rescore") return {score_ = to_float(operand())};
    if (name == "true" || name == "false") return {constant(name == "true")};
    if (name == "int") return {graph_.leaf(Op::Parameter, Type::Int, static_cast<int>(signature_.ints++))};
    if (name == "float" || name == "double") {
      const Type type = name == "float" ? Type::Float : Type::Double;
      return {graph_.leaf(Op::Parameter, type, static_cast<int>(signature_.floats++))};
    }
    if (name == "int_literal") return {constant(number<int64_t>())};
    if (name == "float_literal") return {constant(number<double>())};
    if (name == "double_literal") return {constant(to_double(number<double>()))};
    if (name == "tensor") return read_tensor();
    if (name == "load") return {read_load()};
    expect(name == "where", "is unknown");
    const Expr condition = operand();
    const Expr chosen = operand();
    return {where(condition, chosen, operand())};
  }

  Role role_;
  Graph graph_;
  Expr score_;
  Signature signature_;
  std::vector<Entry> entries_;
  std::string_view instruction_;
  std::string_view words_;
};

}  // namespace

std::shared_ptr<const Definition> decode(std::string_view text, Role role) {
  constexpr size_t kMaxCached = 512;
  // It also covers the initialization of this file's static variables.
  static constinit ForkSafeMutex mutex;
  const std::lock_guard lock(mutex);
  static std::array<std::map<std::string, std::shared_ptr<const Definition>, std::less<>>, 3> caches;
  auto& cache = caches.at(static_cast<size_t>(role));
  if (const auto found = cache.find(text); found != cache.end()) return found->second;
  if (cache.size() >= kMaxCached) cache.clear();
  return cache.emplace(text, Decoder(role).run(text)).first->second;
}

}  // namespace tilewright::expr
