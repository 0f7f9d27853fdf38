// Rewrites that leave less work per pair. They read and write lowered programs.
#pragma once

#include "expr/hoist.h"

namespace tilewright::expr {

/// Gathers the row-only and the column-only terms of integer sums and of chains of `&` and `|`. Exact.
Program regroup(const Program& program, Heads heads);

/// Merges constant factors, replaces divisions and fuses multiply-adds, in values that depend on the score.
/// Those carry rounding errors already; floats made from indices alone stay exact, as they may be floored or compared.
Program relax(const Program& program, Heads heads);

/// The part of `relax` that keeps the order of operations.
Program fuse_multiply_adds(const Program& program, Heads heads);

}  // namespace tilewright::expr
