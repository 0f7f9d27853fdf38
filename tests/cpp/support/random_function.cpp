#include "support/random_function.h"

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "expr/decode.h"
#include "support/formats.h"

namespace tilewright::test {
namespace {

using expr::Input;
using Kind = Term::Kind;

constexpr std::array kTypeNames = {"bool", "int", "float"};

std::string exact_text(Real number) {
  std::ostringstream text;
  text.precision(20);
  text << number;
  return text.str();
}

class Generator {
 public:
  Generator(const Recipe& recipe, Random& random, RandomFunction& out) : recipe_(recipe), random_(random), out_(out) {}

  int value(Type type, int depth) {
    const int term = draw_term(type, depth);
    if (type == Type::Bool || recipe_.casts == 0 || !random_.chance(recipe_.casts)) return term;
    const char* cast =
        type == Type::Int
            ? random_.pick({"wrap_uint8", "wrap_int8", "wrap_int16", "wrap_int32", "wrap_int32"})
            : random_.pick({"to_double", "to_double", "round_float16", "round_bfloat16", "round_float32"});
    return add({Kind::Convert, type, cast, {term}});
  }

  int draw_term(Type type, int depth) {
    if (depth <= 0 || random_.chance(0.08)) return leaf(type);
    if (random_.chance(0.12)) return load(type, depth - 1);
    if (random_.chance(0.1)) return convert(type, value(any_type(), depth - 1));
    if (!random_.chance(0.12)) return operation(type, depth - 1);
    const int condition = value(random_.chance(0.9) ? Type::Bool : any_type(), depth - 1);
    std::vector<int> branches = values({type, at_most(type)}, depth - 1);
    return add({Kind::Where, type, "where", {condition, branches[0], branches[1]}});
  }

  int convert(Type type, int term) { return add({Kind::Convert, type, concat("to_", name_of(type)), {term}}); }

  int operation(Type type, int depth) {
    while (true) {
      const Operation* chosen = &operations()[random_.bits() % operations().size()];
      // Left alone, the many float functions and comparisons would crowd out what real functions are made of.
      if (random_.chance(0.4)) chosen = find_operation(random_.pick({"add", "sub", "mul", "div", "and", "or"}));
      if (type == Type::Bool && random_.chance(0.03)) chosen = find_operation("not");
      Type widest = random_.chance(0.9) ? type : at_most(type);
      if (chosen->typing.compares) widest = random_.chance(recipe_.floats) ? Type::Float : at_most(Type::Int);
      const Type working = chosen->working_type(std::array{widest});
      if (working > chosen->typing.highest || (chosen->typing.compares ? Type::Bool : working) != type) continue;
      if (chosen->arity == 1) return apply(chosen->name, type, {value(widest, depth)});
      std::vector<int> operands = values({widest, at_most(widest)}, depth);
      if (chosen->divides() && !random_.chance(recipe_.unguarded)) {
        operands = {value(widest, depth), number(Type::Int, random_.pick({2, 3, 7, 16, 100, 128, -5}))};
      }
      return apply(chosen->name, type, operands);
    }
  }

 private:
  enum class Axis : uint8_t { Both, Row, Column };

  static const char* name_of(Type type) { return kTypeNames.at(static_cast<size_t>(type)); }
  Type any_type() { return random_.chance(recipe_.floats) ? Type::Float : random_.pick({Type::Bool, Type::Int}); }
  Type at_most(Type type) { return random_.chance(0.8) ? type : std::min(type, any_type()); }

  int add(const Term& term) {
    out_.terms.push_back(term);
    return static_cast<int>(out_.terms.size()) - 1;
  }

  int apply(std::string_view name, Type type, const std::vector<int>& operands) {
    return add({Kind::Operation, type, std::string(name), operands, 0, 0, find_operation(name)});
  }

  /// In either order.
  std::vector<int> values(std::array<Type, 2> types, int depth) {
    const Axis outer = axis_;
    const bool split = outer == Axis::Both && types[0] != Type::Bool && random_.chance(recipe_.separable);
    axis_ = split ? Axis::Row : outer;
    std::vector<int> terms = {value(types[0], depth)};
    axis_ = split ? Axis::Column : outer;
    terms.push_back(value(types[1], random_.chance(0.3) ? 0 : depth));
    axis_ = outer;
    if (random_.chance(0.4)) std::swap(terms[0], terms[1]);
    return terms;
  }

  int input(const char* name, Input which) {
    return add({Kind::Input, expr::type_of(which), name, {}, static_cast<int>(which)});
  }

  Real draw(Type type) {
    if (type == Type::Bool) return random_.between(0, 1);
    if (random_.chance(recipe_.extreme))
      return type == Type::Int ? Real(extreme_integer(random_)) : extreme_real(random_);
    if (random_.chance(0.6)) return type == Type::Int ? random_.between(-3, 9) : random_.between(-6, 8) / 2.0L;
    return type == Type::Int ? random_.between(-recipe_.length / 4, recipe_.length) : Real(random_.real(-3, 3));
  }

  int number(Type type, Real x) {
    std::string words = name_of(type);
    Parameters& parameters = out_.function.parameters;
    if (type == Type::Bool) {
      words = x != 0 ? "true" : "false";
    } else if (random_.chance(0.5)) {
      words += "_literal " + exact_text(x);
    } else if (type == Type::Int) {
      parameters.ints.push_back(static_cast<int64_t>(x));
    } else {
      parameters.floats.push_back(static_cast<double>(x));
    }
    return add({Kind::Number, type, words, {}, 0, x});
  }

  int leaf(Type type) {
    if (!out_.terms.empty() && axis_ == Axis::Both && random_.chance(0.3)) {
      const auto earlier = static_cast<int>(random_.bits() % out_.terms.size());
      if (out_.terms[earlier].type == type && out_.terms[earlier].kind != Kind::Tensor) return earlier;
    }
    if (random_.chance(type == Type::Bool ? 0.1 : 0.3)) return number(type, draw(type));
    if (type == Type::Bool) return apply(random_.pick({"lt", "ge"}), type, {leaf(Type::Int), leaf(Type::Int)});
    if (type == Type::Float) {
      const bool scored = recipe_.role == expr::Role::Score && random_.chance(0.7);
      return scored ? input("score", Input::Score) : convert(type, leaf(Type::Int));
    }
    switch (random_.between(0, 11)) {
      case 0: return input("b", Input::Batch);
      case 1: return input("h", Input::Head);
      case 2: return input("query_length", Input::QueryLength);
      case 3: return input("key_length", Input::KeyLength);
      default: break;
    }
    const Axis axis = axis_ == Axis::Both ? random_.pick({Axis::Row, Axis::Column}) : axis_;
    return axis == Axis::Row ? input("i", Input::Row) : input("j", Input::Column);
  }

  /// Its elements come in runs, as those of real tables do, so that a tile's bounds have something to find.
  int tensor(Type type) {
    DType dtype = DType::Bool;
    while (expr::type_of(dtype) != type)
      dtype = static_cast<DType>(random_.between(0, static_cast<int>(DType::Float64)));
    std::vector<int64_t> shape(random_.pick({0, 1, 1, 1, 2, 2, 3}));
    for (int64_t& size : shape) size = shape.size() == 1 ? recipe_.length : random_.between(1, 9);
    if (!shape.empty() && random_.chance(recipe_.unguarded / 4)) shape[random_.bits() % shape.size()] = 0;
    const Tensor table = random_.chance(0.3) ? Tensor(dtype, shape) : Tensor(dtype, shape, random_);
    const double change = shape.size() == 1 ? 8.0 / static_cast<double>(recipe_.length) : 1;
    Real x = 0;
    for (int64_t n = 0; n < table.size(); ++n) {
      if (n == 0 || random_.chance(change)) x = is_float8(dtype) ? random_.between(0, 255) : draw(type);
      if (dtype >= DType::Float16) {
        table.set_real(n, static_cast<double>(x));
      } else {
        table.set_bits(n, static_cast<int64_t>(x));
      }
    }
    const auto slot = static_cast<int>(out_.captures.size());
    out_.captures.push_back(table);
    out_.function.parameters.captures.push_back(table);
    return tensors_.emplace_back(
        add({Kind::Tensor, type, concat("tensor ", name_of(type), " ", shape.size()), {}, slot}));
  }

  int load(Type type, int depth) {
    int table = tensors_.empty() ? -1 : random_.pick(tensors_);
    if (table < 0 || out_.terms[table].type != type || random_.chance(0.3)) table = tensor(type);
    const int slot = out_.terms[table].slot;
    const TensorView view = out_.captures[slot];
    std::vector<int> operands = {table};
    for (const int64_t size : view.shape()) {
      int index = value(Type::Int, random_.chance(0.5) ? 0 : depth);
      if (size < recipe_.length && random_.chance(0.7)) {
        const int64_t block = recipe_.length / 8 + random_.between(1, 9);
        index = apply("floor_div", Type::Int, {index, number(Type::Int, block)});
      }
      if (!random_.chance(recipe_.unguarded)) {
        index = apply(random_.pick({"mod", "fmod"}), Type::Int, {index, number(Type::Int, size)});
      }
      operands.push_back(index);
    }
    return add({Kind::Load, type, "load", operands, slot});
  }

  const Recipe& recipe_;
  Random& random_;
  RandomFunction& out_;
  std::vector<int> tensors_;
  Axis axis_ = Axis::Both;
};

}  // namespace

int64_t extreme_integer(Random& random) {
  const uint64_t near = (uint64_t{1} << random.pick({15, 16, 24, 30, 31, 31, 32, 53, 61, 62, 63, 63}));
  return static_cast<int64_t>((random.chance(0.5) ? near : 0 - near) + random.between(-2, 2));
}

double extreme_real(Random& random) {
  if (random.chance(0.4)) return static_cast<double>(extreme_integer(random));
  return random.pick({kNan, kNan, kNan, kInf, -kInf, -0.0, 0x1p127, -0x1p127, 0x1p-126});
}

RandomFunction::RandomFunction(const Recipe& recipe, Random& random) {
  Generator generator(recipe, random, *this);
  const int result = generator.operation(recipe.result, recipe.depth - 1);
  if (recipe.role == expr::Role::Score) generator.convert(Type::Float, result);
  for (int n = 0; n < std::ssize(terms); ++n) {
    text += (n == 0 ? "" : ";") + terms[n].words;
    for (const int operand : terms[n].operands) text += concat(" ", n - operand);
  }
  function.definition = expr::decode(text, recipe.role);
}

std::string RandomFunction::describe() const {
  std::string all = concat(text, "\nints ", function.parameters.ints, "; floats");
  for (const double x : function.parameters.floats) all += " " + exact_text(x);
  for (const Tensor& capture : captures) all += concat("; ", capture.view().dtype, capture.view());
  return all;
}

}  // namespace tilewright::test
