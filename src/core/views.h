#pragma once

#include <cstdint>

#include "tilewright/tensor.h"

namespace tilewright {

/// The size of the last dimension; 1 for a single number.
inline int64_t width_of(const TensorView& tensor) { return tensor.rank > 0 ? tensor.sizes[tensor.rank - 1] : 1; }

/// `count` elements of each row, `step` apart.
TensorView columns(TensorView tensor, int64_t first, int64_t count, int64_t step = 1);

/// Dense strides that keep the tensor's order of dimensions in memory. With `by_rows`, the last stays innermost.
TensorView dense_like(TensorView tensor, bool by_rows);

/// Whether two views of one shape put every element at the same address.
bool coincide(const TensorView& a, const TensorView& b);

/// Whether any byte belongs to both. It also says so of views that are too tangled to tell apart quickly.
bool overlap(const TensorView& a, const TensorView& b);

}  // namespace tilewright
