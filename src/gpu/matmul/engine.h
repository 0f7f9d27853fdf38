#pragma once

#include <memory>

#include "core/matmul.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

std::unique_ptr<matmul::Engine> matmul_engine(Gpu& gpu, const matmul::Problem& problem, const Context& context);

}  // namespace tilewright::gpu
