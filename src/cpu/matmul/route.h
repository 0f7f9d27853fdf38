#pragma once

#include "tilewright/route.h"

namespace tilewright::cpu {

void route(const Router& router, const TensorView& ids, const TensorView& weights, const Context& context);

}  // namespace tilewright::cpu
