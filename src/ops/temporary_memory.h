#pragma once

#include <optional>
#include <vector>

#include "core/memory.h"
#include "gpu/runtime/device.h"

namespace tilewright::ops {

/// Memory for the intermediate tensors of one operation, on `gpu` or, if that is null, on the CPU.
class TemporaryMemory {
 public:
  TemporaryMemory(gpu::Gpu* gpu, const Context& context) {
    if (gpu != nullptr) scratch_.emplace(*gpu, context);
  }

  /// Returns `layout`, whose strides are dense, with uninitialized data.
  TensorView allocate(TensorView layout) {
    const int64_t bytes = layout.numel() * size_of(layout.dtype);
    layout.data = scratch_ ? scratch_->allocate(bytes) : buffers_.emplace_back(bytes).data();
    return layout;
  }

 private:
  std::optional<gpu::Scratch> scratch_;
  std::vector<Buffer> buffers_;
};

}  // namespace tilewright::ops
