#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/runtime/device.h"

namespace tilewright::gpu {

/// Those of a typical card. Throws, saying which cards are supported, for any other architecture.
Properties properties_of(std::string_view architecture);

/// The architecture to compile for a GPU of `device_version`, such as 103: its own if `compiler_versions` has it, or
/// else the first of its major version. Code for one in between may be for a Tegra (87, 101), and run on no other GPU.
int select_nvidia_target(int device_version, std::span<const int> compiler_versions);

/// The macros that select the dialect, as compiler flags.
std::vector<std::string> dialect_flags(const Properties& device);

}  // namespace tilewright::gpu
