// The C++ interface of the operations on rows. The Python tests cover their numbers on every backend.
#include "tilewright/rows.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <vector>

namespace tilewright {
namespace {

using Floats = std::vector<float>;

TensorView row(const Floats& values) { return {values.data(), DType::Float32, {std::ssize(values)}}; }

TEST(Rows, AGateBuiltInCppHasItsDerivatives) {
  const Floats g = {1, 2, -3};
  const Floats u = {4, 5, 6};
  const Floats upstream = {1, 1, 2};
  const Gated inputs{make_gate([](Expr x, Expr y) { return x * x * y + y; }), row(g), row(u)};
  Floats out(3);
  Floats by_gate(3);
  Floats by_up(3);
  gated(inputs, row(out));
  gated_backward(inputs, {row(upstream), row(by_gate), row(by_up)});
  EXPECT_EQ(out, (Floats{8, 25, 60}));
  EXPECT_EQ(by_gate, (Floats{8, 20, -72}));
  EXPECT_EQ(by_up, (Floats{2, 5, 20}));
}

TEST(Rows, NamedGatesTakeTheirNumbers) {
  const Floats g = {1, 2, 3};
  Floats out(3);
  gated({named_gate("fatrelu", {1.5}), row(g), row(g)}, row(out));
  EXPECT_EQ(out, (Floats{0, 4, 9}));
  EXPECT_THROW(named_gate("fatrelu", {1, 2}), std::invalid_argument);
}

TEST(Rows, OnlyGatesServeAsGates) {
  const Floats x = {1, 2};
  const Function score = make_score([](Expr value, Expr, Expr, Expr, Expr) { return value; });
  EXPECT_THROW(gated({score, row(x)}, row(x)), std::invalid_argument);
  EXPECT_THROW(gated({named_gate("swiglu"), row(x)}, row(x)), std::invalid_argument);
  EXPECT_THROW(make_activation([&](Expr value) { return value * load(row(x), {0}); }), std::invalid_argument);
}

TEST(Rows, NormAndRotaryWorkInPlace) {
  Floats x = {2, -2, 2, 2};
  const Floats weight = {1, 2, 3, 4};
  rms_norm({.input = row(x), .weight = row(weight), .eps = 0}, {row(x)});
  EXPECT_EQ(x, (Floats{1, -2, 3, 4}));
  const Floats cos = {0};
  const Floats sin = {1};
  rotary({.input = row(x), .out = row(x), .cos = row(cos), .sin = row(sin)});
  EXPECT_EQ(x, (Floats{2, 1, 3, 4}));
}

}  // namespace
}  // namespace tilewright
