#pragma once

#include <optional>

#include "expr/hoist.h"

namespace tilewright::expr {

/// The outputs of a tile-bounds program.
enum TileVerdict : uint8_t { kMayBeVisible, kAllVisible };

/// From a hoisted mask, whose outputs are visibility and perhaps a fault, a program that judges a whole tile.
/// Its RowTerm 2k and 2k + 1 are the least and the greatest value of row term k in the tile, and likewise for columns;
/// both are NaN if any value is. A tile in which a fault is possible stays undecided.
/// The program needs 64-bit integers.
Program bound_tile(const Hoisted& mask);

/// The same for a lowered mask, from the ends of i and h (RowTerm 0 to 3) and of j (ColumnTerm 0 and 1) alone.
/// Gives nothing where the ends of the mask's own terms would tell more.
std::optional<Program> bound_tile_by_indices(const Program& mask, Heads heads);

}  // namespace tilewright::expr
