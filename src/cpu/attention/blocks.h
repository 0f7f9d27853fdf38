// Tables of blocks on the CPU, for arguments whose shapes, dtypes and devices are already checked.
#pragma once

#include "tilewright/blocks.h"

namespace tilewright::cpu {

/// These two take no empty table, batch or heads.
void classify_blocks(const Function& mask, const BlockGrid& grid, const TensorView& states, const Context& context);
bool bounds_imply_blocks(const Function& mask, const BlockGrid& grid, int64_t batch, int64_t heads,
                         const TensorView& states, const Context& context);

void tabulate_blocks(const BlockList& partial, const BlockList& full, const BlockTable& table);

}  // namespace tilewright::cpu
