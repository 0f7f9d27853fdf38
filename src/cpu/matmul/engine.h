#pragma once

#include <memory>

#include "core/matmul.h"

namespace tilewright::cpu {

std::unique_ptr<matmul::Engine> matmul_engine(const matmul::Problem& problem, const Context& context);

}  // namespace tilewright::cpu
