#pragma once

#include <optional>

#include "gpu/runtime/device.h"
#include "tilewright/gpu.h"

namespace tilewright::gpu {

/// What the call names decides, and otherwise the framework's flags, which AMD cards do not heed. A card without TF32
/// is always IEEE.
inline Precision choose_precision(Precision flags, std::optional<Precision> named, const Properties& device) {
  if (!device.has_tf32) return Precision::Ieee;
  return named.value_or(device.dialect == Dialect::Cdna ? Precision::Ieee : flags);
}

}  // namespace tilewright::gpu
