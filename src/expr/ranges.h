// Bounds a program over a whole call, to learn whether 32-bit integers will do.
#pragma once

#include <array>
#include <functional>

#include "expr/evaluate.h"

namespace tilewright::expr {

struct IntRange {
  int64_t low = 0;
  int64_t high = 0;
};

struct Domain {
  /// The range of each integer Input.
  std::array<IntRange, kInputCount> inputs{};
  /// The range of an integer capture's elements.
  std::function<IntRange(const TensorView&)> elements;
  Precision precision = Precision::Single;

  IntRange& operator[](Input input) { return inputs[static_cast<size_t>(input)]; }
};

IntRange range_of(DType dtype);

class RangeAnalysis {
 public:
  struct Result {
    bool fits_int32;            ///< No integer in the program can leave int32, or is made from a NaN.
    bool narrow_but_for_loads;  ///< The same, apart from loads that are only compared.
    bool last_may_hold;         ///< False only if the program's last output is a bool that never holds.
  };

  /// Of a lowered program.
  explicit RangeAnalysis(const Program& program);

  /// Reads the captures' shapes, and their memory only through `domain.elements`.
  [[nodiscard]] Result run(const Parameters& parameters, const Domain& domain) const;

 private:
  Program bounds_;
  /// The program has no parameters, and is harmless for all inputs up to kOrdinarySize. Tiny calls then skip the work.
  bool plain_ = false;
};

}  // namespace tilewright::expr
