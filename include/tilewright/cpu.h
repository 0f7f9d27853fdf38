// The CPU's instruction sets, and its limits for benchmarks to compare with.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// What this build can run on this machine.
std::vector<std::string_view> supported_instruction_sets();

/// The one in use: by default the best, capped by the environment variable TILEWRIGHT_CPU.
std::string_view instruction_set();

/// Applies to the whole process. An empty name restores the default.
void select_instruction_set(std::string_view name);

/// FLOP/s of a register-only loop, on all threads, of the multiply-add that kernels use for this dtype.
double measure_peak(DType dtype, const Context& context = {});

/// Bytes per second of one read of this memory, on all threads.
double measure_read_rate(const void* data, size_t bytes, const Context& context = {});

}  // namespace tilewright::cpu
