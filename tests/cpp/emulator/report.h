#pragma once

#include <string>

#include "gpu/runtime/compiling_gpu.h"

namespace tilewright::emulator {

/// What the vendor's compiler made of a kernel, as one line of `take_reports`.
std::string report_on(const gpu::Kernel& kernel, const gpu::Properties& device);

}  // namespace tilewright::emulator
