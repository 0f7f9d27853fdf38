// The vocabulary in which portable kernels are written. It needs no other header, the compiler's included.
//
// The runtime defines one of TW_NVIDIA, TW_CDNA, TW_RDNA and TW_INTEL, and TW_ARCHITECTURE (90 for sm_90, 0x942 for
// gfx942, 2 for xe2).
// Vendors' compilers declare `exp`, `fma` and the like globally, so write kernels inside namespace tw.
#pragma once

#include "dialect/floats.h"
#include "dialect/lanes.h"
#include "dialect/product.h"
#include "dialect/tile.h"
