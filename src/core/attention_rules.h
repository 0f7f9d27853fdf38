// What every backend derives from attention's options in the same way.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "tilewright/attention.h"

namespace tilewright {

inline double scale_of(const AttentionInputs& in) {
  return in.scale.value_or(1 / std::sqrt(std::max<int64_t>(in.query.sizes[3], 1)));
}

/// The factor on the weights that dropout keeps.
inline double dropout_gain(const AttentionInputs& in) { return in.dropout < 1 ? 1 / (1 - in.dropout) : 0; }

/// A pair is kept if its hash is at least this.
inline uint32_t dropout_threshold(const AttentionInputs& in) {
  return static_cast<uint32_t>(std::min(in.dropout * 0x1p32, 0x1p32 - 1));
}

/// The captures whose gradients are asked for and have any element.
inline std::vector<int> wanted_captures(const std::vector<TensorView>& gradients) {
  std::vector<int> wanted;
  for (int n = 0; n < std::ssize(gradients); ++n) {
    if (gradients[n] && gradients[n].numel() > 0) wanted.push_back(n);
  }
  return wanted;
}

}  // namespace tilewright
