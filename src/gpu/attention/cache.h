// Cache writes on a GPU, for arguments whose shapes, dtypes and devices are already checked.
#pragma once

#include "gpu/runtime/device.h"
#include "tilewright/cache.h"

namespace tilewright::gpu {

void append_cache(Gpu& gpu, const CacheAppend& in, const Context& context);

}  // namespace tilewright::gpu
