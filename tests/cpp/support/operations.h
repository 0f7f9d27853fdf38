// What each operation of the language means, stated without any of the library's code.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "tilewright/expr.h"

namespace tilewright::test {

using expr::Type;
/// Wider than any float of the library, and wide enough for any int64.
using Real = long double;

/// The types in which an operation computes. Operands are promoted to the lowest of them that holds them all.
struct Typing {
  Type lowest;
  Type highest;
  bool compares = false;
};

struct Operation {
  std::string_view name;
  int arity;
  Typing typing;
  int64_t (*on_integers)(int64_t, int64_t);  ///< A bool result is whether this is non-zero.
  Real (*on_reals)(Real, Real);              ///< Null for the divisions that round, which take several steps.
  bool approximate = false;                  ///< Its float result need not be correctly rounded.

  [[nodiscard]] Type working_type(std::span<const Type> operands) const;
  [[nodiscard]] bool divides() const { return arity == 2 && on_reals == nullptr && typing.highest == Type::Float; }
};

/// All that have one or two operands, other than the conversions.
std::span<const Operation> operations();
/// Null if there is none of that name.
const Operation* find_operation(std::string_view name);

}  // namespace tilewright::test
