// Evaluates a random function as it is written, in more precision than the library has.
#pragma once

#include <array>
#include <ostream>

#include "expr/evaluate.h"
#include "support/random_function.h"

namespace tilewright::test {

using expr::Precision;

/// The inputs at one pair.
struct Point {
  Real score = 0;
  std::array<int64_t, expr::kInputCount> indices{};

  int64_t& operator[](expr::Input input) { return indices.at(static_cast<size_t>(input)); }
};

Point random_point(const Recipe& recipe, Random& random);
std::ostream& operator<<(std::ostream& out, const Point& point);

/// A value, and how far the library may stray from it.
struct Sample {
  Real value = 0;
  Real slack = 0;          ///< What rounding may add up to.
  bool known = true;       ///< False where rounding decides a comparison or the like, so that any value is right.
  bool may_fault = false;  ///< A bad index or divisor reaches the value, past every where, `&` and `|`.
  bool scored = false;     ///< A float that follows the score, whose products may be rearranged.
  bool singular = false;   ///< The score has passed through an infinity, a tie or the end of a domain.

  [[nodiscard]] bool allows(Real actual) const;
};

std::ostream& operator<<(std::ostream& out, const Sample& sample);

struct Reference {
  const RandomFunction& function;
  Precision precision = Precision::Double;
  /// What a bad index or a division by zero gives.
  int64_t garbage = 0;
  /// One element of a capture can be moved, for finite differences.
  int moved_capture = -1;
  int64_t moved_element = 0;
  Real movement = 0;

  Sample operator()(const Point& point) const;
};

}  // namespace tilewright::test
