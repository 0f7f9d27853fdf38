#pragma once

#include <span>

#include "core/row_jobs.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

void gated(Gpu& gpu, const GatedJob& job, const Context& context);
void norm(Gpu& gpu, const NormJob& job, const Context& context);
/// One or two jobs of the same dtypes, tables and direction, in one launch.
void rotary(Gpu& gpu, std::span<const RotaryJob> jobs, const Context& context);

}  // namespace tilewright::gpu
