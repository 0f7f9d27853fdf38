#pragma once

#include "tilewright/attention.h"
#include "tilewright/blocks.h"
#include "tilewright/cache.h"
#include "tilewright/context.h"
#include "tilewright/cpu.h"
#include "tilewright/expr.h"
#include "tilewright/gate.h"
#include "tilewright/gpu.h"
#include "tilewright/moe.h"
#include "tilewright/quantize.h"
#include "tilewright/rows.h"
#include "tilewright/tensor.h"
