// What the planning of every Hopper kernel shares.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "gpu/kernels/tensor_map.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

inline constexpr int kPanelColumns = 64;
inline constexpr int kGroupThreads = 128;

/// Why this GPU is not to run Hopper's kernels, or nothing if it is.
std::optional<std::string_view> hopper_obstacle(const Gpu& gpu);

/// For copies of `rows` rows of a tensor of four dimensions. Rows of 128 bytes get the swizzle that wgmma reads.
tw::TensorMapWords panel_map(Gpu& gpu, const TensorView& tensor, int rows, int row_bytes = 128);

}  // namespace tilewright::gpu
