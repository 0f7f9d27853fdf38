// The expression language that states masks, score changes and gates.
//
// Values are bool, int64, float or double, and promote in that order. Floats are fp32, or fp64 for fp64 inputs.
// The operators follow PyTorch: `/` is true division, `%` takes the divisor's sign, and integers wrap.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tilewright/tensor.h"

namespace tilewright {

namespace expr {
class Graph;
class Definition;
enum class Type : uint8_t { Bool, Int, Float, Double };
}  // namespace expr

/// A value inside a function that is being built. It is valid only until that function is finished.
class Expr {
 public:
  Expr(bool value) : type_(expr::Type::Bool), integer_(value ? 1 : 0) {}
  template <std::integral T>
  Expr(T value) : type_(expr::Type::Int), integer_(static_cast<int64_t>(value)) {}
  template <std::floating_point T>
  Expr(T value) : type_(expr::Type::Float), real_(static_cast<double>(value)) {}

  [[nodiscard]] expr::Type type() const { return type_; }

 private:
  friend class expr::Graph;
  Expr(expr::Graph* graph, int node, expr::Type type) : graph_(graph), node_(node), type_(type) {}

  expr::Graph* graph_ = nullptr;  // Null for a literal, which joins a graph when it meets one of its values.
  int node_ = -1;
  expr::Type type_;
  int64_t integer_ = 0;
  double real_ = 0;
};

Expr operator-(Expr x);
Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr floor_div(Expr a, Expr b);
Expr trunc_div(Expr a, Expr b);
Expr fmod(Expr a, Expr b);
Expr pow(Expr base, Expr exponent);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
Expr abs(Expr x);
Expr sign(Expr x);

Expr operator==(Expr a, Expr b);
Expr operator!=(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator>(Expr a, Expr b);
Expr operator>=(Expr a, Expr b);

/// Bitwise on integers, logical on bools.
Expr operator~(Expr x);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator<<(Expr a, Expr bits);
Expr operator>>(Expr a, Expr bits);
Expr operator!(Expr x);
Expr operator&&(Expr a, Expr b);
Expr operator||(Expr a, Expr b);
Expr where(Expr condition, Expr a, Expr b);

Expr to_bool(Expr x);
/// Truncates and saturates; NaN gives 0.
Expr to_int(Expr x);
Expr to_float(Expr x);
Expr to_double(Expr x);
Expr floor(Expr x);
Expr ceil(Expr x);
Expr trunc(Expr x);
Expr round(Expr x);

Expr sqrt(Expr x);
Expr rsqrt(Expr x);
Expr exp(Expr x);
Expr exp2(Expr x);
Expr expm1(Expr x);
Expr log(Expr x);
Expr log2(Expr x);
Expr log1p(Expr x);
Expr sin(Expr x);
Expr cos(Expr x);
Expr tanh(Expr x);
Expr erf(Expr x);
Expr sigmoid(Expr x);
/// `factor * sigmoid(x)`, as one operation.
Expr times_sigmoid(Expr factor, Expr x);
Expr softplus(Expr x);
Expr relu(Expr x);
Expr silu(Expr x);
Expr gelu(Expr x);
Expr gelu_tanh(Expr x);

/// The values of a function that can change from call to call without any new analysis.
struct Parameters {
  std::vector<TensorView> captures;
  std::vector<int64_t> ints;
  std::vector<double> floats;
};

/// A mask, a score change or a gate. Build it once and reuse it: its analysis is kept. By default it means none.
struct Function {
  std::shared_ptr<const expr::Definition> definition;
  Parameters parameters;

  explicit operator bool() const { return definition != nullptr; }
};

/// `body(b, h, i, j)` says whether query i of head h in sequence b sees key j.
Function make_mask(const std::function<Expr(Expr, Expr, Expr, Expr)>& body);
/// `body(x, b, h, i, j)` gives the score that replaces the scaled product x.
Function make_score(const std::function<Expr(Expr, Expr, Expr, Expr, Expr)>& body);

/// The lengths of the current sequence. These and `load` work only inside the body of a function.
Expr query_length();
Expr key_length();

/// Reads `tensor` when the kernel runs, so its memory must outlive the function. Negative indices wrap.
/// The function's captures are its distinct tensors in order of first use. A float64 tensor gives a double.
Expr load(const TensorView& tensor, std::initializer_list<Expr> indices);

}  // namespace tilewright
