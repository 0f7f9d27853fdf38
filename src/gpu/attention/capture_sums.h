// The memory in which kernels sum the gradients of the tensors that a score change captures.
#pragma once

#include <span>
#include <vector>

#include "gpu/attention/call.h"

namespace tilewright::gpu {

/// Zeroed, and entered in the call's arguments.
void allocate_capture_sums(AttentionCall& call, std::span<const TensorView> gradients, std::span<const int> wanted);

void round_capture_sums(const AttentionCall& call, std::span<const TensorView> gradients, std::span<const int> wanted);

}  // namespace tilewright::gpu
