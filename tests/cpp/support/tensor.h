#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "support/random.h"
#include "tilewright/tensor.h"

namespace tilewright::test {

/// Owns memory whose bytes begin as all ones, which reads as NaN or -1. Elements are numbered in row-major order.
class Tensor {
 public:
  /// Contiguous, and with nothing to spare, so that the address sanitizer sees an access past either end.
  Tensor(DType dtype, const std::vector<int64_t>& shape);
  /// With a margin, gaps, and its dimensions in a random order, of which the last `dense_dims` stay contiguous.
  Tensor(DType dtype, const std::vector<int64_t>& shape, Random& random, int dense_dims = 0);

  operator const TensorView&() const { return view_; }
  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] int64_t size() const { return view_.numel(); }

  [[nodiscard]] char* address(int64_t element) const;
  [[nodiscard]] double real(int64_t element) const;
  [[nodiscard]] int64_t integer(int64_t element) const;
  [[nodiscard]] std::vector<double> reals() const;
  /// Not for FP8.
  void set_real(int64_t element, double value) const;
  /// Stores the low bytes: an integer, or the pattern of a float.
  void set_bits(int64_t element, int64_t bits) const;

  /// Whether every byte outside the elements is as it began.
  [[nodiscard]] bool markers_intact() const;
  [[nodiscard]] bool untouched() const;

 private:
  [[nodiscard]] int64_t offset(int64_t element) const;

  std::shared_ptr<std::vector<char>> memory_;
  TensorView view_;
};

}  // namespace tilewright::test
