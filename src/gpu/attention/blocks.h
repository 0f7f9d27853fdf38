// Tables of blocks on a GPU, for arguments whose shapes, dtypes and devices are already checked.
#pragma once

#include "gpu/runtime/device.h"
#include "tilewright/blocks.h"

namespace tilewright::gpu {

/// `states` is not empty.
void classify_blocks(Gpu& gpu, const Function& mask, const BlockGrid& grid, const TensorView& states,
                     const Context& context);
void tabulate_blocks(Gpu& gpu, const BlockList& partial, const BlockList& full, const BlockTable& table,
                     const Context& context);

}  // namespace tilewright::gpu
