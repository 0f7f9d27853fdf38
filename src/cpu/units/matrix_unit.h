// Matrix instructions take over whole products from the vector kernels, which stay as they are around them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tilewright::cpu {

enum class Update : uint8_t { Store, Add, RescaleAndAdd };

/// How A lies in memory: with its depth consecutive, or with its rows consecutive.
enum class Order : uint8_t { RowMajor, DepthMajor };

/// C[rows, vectors] from A[rows, depth] and B[depth, vectors]. Depth counts words; strides count words or Reals.
/// Each element of C is one sum along the depth, which then updates C, so its bits do not depend on the blocking.
template <class Word, class Real>
struct ProductOf {
  const Word* a;
  ptrdiff_t a_stride;
  const Word* b;
  ptrdiff_t b_stride;
  Real* c;
  ptrdiff_t c_stride;
  int rows;
  int vectors;
  int depth;
  Update update = Update::Store;
  const Real* rescale = nullptr;  ///< One factor per column of C.
  /// How many words before `a` and `b` were left out because they add nothing. The bits are as if they were there.
  int skipped = 0;
};

/// A word is two bf16.
using PairProduct = ProductOf<uint32_t, float>;

struct MatrixUnit {
  std::string_view name;
  /// Of a product's vectors.
  int lanes;
  void (*multiply)(const PairProduct& product, Order order);
  /// Runs independent products on registers, and returns how many operations that made.
  double (*spin)(int64_t rounds);
};

/// That of the instruction set in use, or null.
const MatrixUnit* matrix_unit();

/// Compares small products with a scalar loop, and warns if they differ.
bool passes_self_test(const MatrixUnit& unit);
/// Gives `passed`, after a warning if it is false.
bool report_self_test(std::string_view instructions, bool passed);

// Each exists only in the builds for its architecture.
extern const MatrixUnit amx_unit;
extern const MatrixUnit bfmmla_unit;

}  // namespace tilewright::cpu
