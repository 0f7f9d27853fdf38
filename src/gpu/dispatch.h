// How every front end selects its backend.
#pragma once

#include <string_view>

#include "gpu/runtime/device.h"

namespace tilewright::gpu {

/// Throws std::out_of_range for every error flag that kernels have set since the last check, and clears the flags.
/// Kernels cannot throw and no call waits for them, so a bad index in device memory is raised by a later operation.
void check_device_errors(Gpu& gpu, std::string_view operation);

/// Calls `run` with the GPU of `device`, or with null for the CPU. Under `compile_for` it calls both: the compile
/// target builds the kernels, and the CPU computes the results.
template <class Run>
void dispatch(std::string_view operation, Device device, const Run& run) {
  Gpu* gpu = gpu_for(device);
  if (gpu != nullptr) check_device_errors(*gpu, operation);
  run(gpu);
  if (gpu != nullptr && gpu == get_compile_target()) run(nullptr);
}

}  // namespace tilewright::gpu
