// What the matmul engine does on every backend. Grouped products and the mixture of experts are sequences of these.
#pragma once

#include <string>
#include <string_view>

#include "tilewright/moe.h"

namespace tilewright::matmul {

/// One call's routing, once its shapes are checked.
struct Problem {
  std::string_view operation;
  Routing routing;
  int64_t pairs;
  int64_t tokens;
  int64_t experts;
  DType dtype;
  Device device;
  MatmulOptions options;

  [[nodiscard]] int64_t rows(RowOrder order) const { return order == RowOrder::Token ? tokens : pairs; }
};

struct Matrix {
  TensorView view;
  RowOrder order = RowOrder::Sorted;

  explicit operator bool() const { return static_cast<bool>(view); }
  [[nodiscard]] int64_t width() const { return view.sizes[1]; }
};

/// What becomes of a row's sums, with w as its routing weight or else 1.
enum class Epilogue : uint8_t {
  Plain,         ///< out = w (sums + bias)
  Gate,          ///< before_gate = sums + bias, and out = w gate(before_gate)
  GateGradient,  ///< The sums are the gradient of gate(before_gate), and out is w times that of before_gate.
};

/// Each pair's row of `input` times its expert's weights. Results of skipped pairs stay unwritten.
struct Product {
  Matrix input;
  Weights weights;
  Epilogue epilogue = Epilogue::Plain;
  TensorView bias;
  bool weighted = false;
  const Function* gate = nullptr;
  GateLayout halves = GateLayout::Single;
  Matrix before_gate;  ///< Optional for Gate
  Matrix out;          ///< No two pairs share a row. Optional for GateGradient.

  // The optional results of GateGradient.
  Matrix gated;                 ///< w gate(before_gate)
  TensorView routing_gradient;  ///< Per pair: sums . gate(before_gate) + input . input_bias; 0 if it is skipped
  TensorView input_bias;

  /// With quantised weights, `input` may be codes too, of one matrix. An engine sees only these row scales, and the
  /// rest decoded, unless it `multiplies_codes`.
  Quantization input_quantization = {};

  /// Whether two columns of sums make one of the result.
  [[nodiscard]] bool pairs_columns() const { return epilogue == Epilogue::Gate && halves != GateLayout::Single; }
};

/// Sorts a problem's pairs once, for all the products that follow.
class Engine {
 public:
  virtual ~Engine() = default;

  /// Uninitialised, and valid while the engine is.
  virtual Matrix temporary(RowOrder order, int64_t width) = 0;
  /// Whether `multiply` takes this product's input as the codes that it is.
  [[nodiscard]] virtual bool multiplies_codes(const Product& /*product*/) const { return false; }
  virtual void multiply(const Product& product) = 0;
  /// out[e] = left^T right, over the pairs of expert e. The last stride of `out` is 1.
  virtual void sum_outer_products(const Matrix& left, const Matrix& right, const TensorView& out) = 0;
  /// out[e] = the sum of expert e's rows, each times its routing weight if `weighted`.
  virtual void sum_by_expert(const Matrix& rows, bool weighted, const TensorView& out) = 0;
  /// Adds up each token's pairs, in their order.
  virtual void sum_by_token(const TensorView& pairs, const TensorView& out) = 0;
  /// Writes zeros to the rows that `multiply` leaves out.
  virtual void clear_skipped(const Matrix& out) = 0;
  [[nodiscard]] virtual std::string explain(const Product& product) const = 0;
};

}  // namespace tilewright::matmul
