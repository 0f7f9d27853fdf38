// Splits a program by what its nodes depend on, so that only the truly two-dimensional part runs per pair.
#pragma once

#include <vector>

#include "expr/program.h"

namespace tilewright::expr {

/// What a value varies with inside one block of work. The values combine by bitwise or.
enum Variation : uint8_t { kUniform = 0, kByRow = 1, kByColumn = 2, kByPair = 3 };

/// Whether the rows of a block may belong to different heads.
enum class Heads : uint8_t { One, Mixed };

std::vector<Variation> variations(const Program& program, Heads heads);

struct Hoisted {
  Program rows;               ///< Output k is RowTerm k of `pairs`.
  Program columns;            ///< Output k is ColumnTerm k.
  Program pairs;              ///< Has the original outputs. Its leaves are terms, constants, Score and Upstream.
  std::vector<bool> uniform;  ///< For each row term, whether all rows share it.
};

Hoisted hoist(const Program& program, Heads heads);

}  // namespace tilewright::expr
