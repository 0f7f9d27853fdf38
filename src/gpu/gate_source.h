// A gate as device source, which gpu/kernels/gate.h calls.
#pragma once

#include <cstdint>
#include <string>

#include "expr/gate.h"
#include "gpu/kernels/gate_words.h"

namespace tilewright::gpu {

/// Defines `struct Gate`. With `approximate`, it may use the hardware's exp, tanh and division.
const std::string& gate_source(const Function& gate, bool approximate);

tw::GateWords gate_words(const Function& gate);

}  // namespace tilewright::gpu
