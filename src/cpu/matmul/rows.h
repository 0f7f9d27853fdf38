#pragma once

#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// Rows that may lie anywhere, each of `width` consecutive elements. Dense, packed and paged tensors all come to this.
struct Rows {
  char* const* pointers;
  int count;
  int width;
  DType dtype;
  int64_t offset = 0;  ///< Bytes to add to each pointer.

  template <class T>
  [[nodiscard]] T* row(int index) const {
    return reinterpret_cast<T*>(pointers[index] + offset);
  }
};

}  // namespace tilewright::cpu
