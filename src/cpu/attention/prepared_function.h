// A mask or score change in the form that one call needs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/interpreter/machine.h"
#include "expr/definition.h"
#include "expr/lower.h"
#include "expr/ranges.h"

namespace tilewright::cpu {

/// Depends only on the function's structure, so its definition keeps it.
struct CompiledFunction {
  Routine rows;
  Routine columns;
  Routine pairs;
  Routine tile_bounds;  ///< Masks only.
};

struct PreparedFunction {
  const Function* function;
  expr::Role role;
  expr::Heads heads;
  bool wide;     ///< Integers need 64 bits.
  bool checked;  ///< The second output reports faults.
  const CompiledFunction* code;

  /// The same function for a purpose of the backward pass.
  [[nodiscard]] PreparedFunction for_purpose(expr::Purpose purpose, std::span<const int> wanted_captures = {}) const;
};

/// For the function's value. `pairs` is the size of the call, which limits how large a capture is worth scanning.
PreparedFunction prepare(const Function& function, expr::Role role, expr::Heads heads, expr::Domain domain,
                         double pairs);

/// Whether mixing heads in a block would cost the function its column-only terms, or a mask its bounds.
bool prefers_one_head(const Function& function, expr::Role role);

}  // namespace tilewright::cpu
