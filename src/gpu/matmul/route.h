#pragma once

#include "gpu/runtime/device.h"
#include "tilewright/route.h"

namespace tilewright::gpu {

void route(Gpu& gpu, const Router& router, const TensorView& ids, const TensorView& weights, const Context& context);

}  // namespace tilewright::gpu
