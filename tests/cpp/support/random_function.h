// Random masks and score changes, in a form of the tests' own that reaches the library only as text.
#pragma once

#include <string>
#include <vector>

#include "expr/definition.h"
#include "support/operations.h"
#include "support/random.h"
#include "support/tensor.h"

namespace tilewright::test {

/// One instruction.
struct Term {
  enum class Kind : uint8_t { Input, Number, Tensor, Load, Convert, Where, Operation };
  Kind kind;
  Type type;
  std::string words;  ///< Its text, without the operands.
  std::vector<int> operands;
  int slot = 0;  ///< Which input or capture.
  Real number = 0;
  const Operation* operation = nullptr;
};

/// What to draw from.
struct Recipe {
  expr::Role role = expr::Role::Score;
  Type result = Type::Float;
  int depth = 4;
  int64_t length = 40;     ///< Of the sequences, and so of most tables and ordinary constants.
  double extreme = 0.1;    ///< The chance that a number is near an integer limit, infinite or NaN.
  double unguarded = 0.3;  ///< The chance that an index or divisor is left free to fault.
  double floats = 0.33;    ///< The share of comparisons that are between floats.
  double separable = 0.2;  ///< The chance that an operation joins a term of the row with a term of the column.
  double casts = 0;        ///< The chance that a value is cast to another width. `Reference` requires 0.
};

struct RandomFunction {
  RandomFunction(const Recipe& recipe, Random& random);

  /// A score's result is converted to float.
  std::vector<Term> terms;
  std::vector<Tensor> captures;
  std::string text;
  Function function;

  /// The text and the parameters, for a failure's message.
  [[nodiscard]] std::string describe() const;
};

int64_t extreme_integer(Random& random);
double extreme_real(Random& random);

}  // namespace tilewright::test
