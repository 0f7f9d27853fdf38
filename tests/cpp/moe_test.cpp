// The matmul engine through the public C++ API. Its accuracy is tested from Python.
#include "tilewright/moe.h"

#include <gtest/gtest.h>

#include <array>
#include <stdexcept>

#include "tilewright/gate.h"

namespace tilewright {
namespace {

template <size_t Count>
TensorView floats(const std::array<float, Count>& values, std::initializer_list<int64_t> shape) {
  return {values.data(), DType::Float32, shape};
}

/// Two tokens of one feature, and two experts: expert 0 gives 10 (2x)(3x), and expert 1 gives 100 (x)(-x).
struct TinyMoe : testing::Test {
  std::array<float, 2> x{1, 2};
  std::array<float, 4> up{2, 3, 1, -1};
  std::array<float, 2> down{10, 100};
  std::array<int32_t, 4> ids{0, 1, -1, 0};
  std::array<float, 4> weights{1, 0.5, 7, 0.25};
  Moe layer{.x = floats(x, {2, 1}),
            .up = {floats(up, {2, 2, 1})},
            .down = {floats(down, {2, 1, 1})},
            .routing = {.expert_ids = {ids.data(), DType::Int32, {2, 2}}, .weights = floats(weights, {2, 2})},
            .gate = make_gate([](Expr g, Expr u) { return g * u; })};
  std::array<float, 2> out{-1, -1};
};

TEST_F(TinyMoe, RunsForwardAndBackward) {
  std::array<float, 8> before_gate{};
  moe(layer, floats(out, {2, 1}), floats(before_gate, {4, 2}));
  EXPECT_EQ(out, (std::array<float, 2>{10, 60}));

  const std::array<float, 2> upstream{1, 1};
  std::array<float, 2> of_x{};
  std::array<float, 4> of_weights{};
  moe_backward(
      layer, floats(before_gate, {4, 2}),
      {.out = floats(upstream, {2, 1}), .x = floats(of_x, {2, 1}), .routing_weights = floats(of_weights, {2, 2})});
  EXPECT_EQ(of_x, (std::array<float, 2>{20, 60}));
  EXPECT_EQ(of_weights, (std::array<float, 4>{60, -100, 0, 240}));
}

TEST_F(TinyMoe, RefusesBeforeItWrites) {
  EXPECT_THROW(moe(layer, floats(out, {1, 1})), std::invalid_argument);
  EXPECT_THROW(moe(layer, layer.x), std::invalid_argument);
  ids[3] = 3;
  EXPECT_THROW(moe(layer, floats(out, {2, 1})), std::out_of_range);
  EXPECT_EQ(out, (std::array<float, 2>{-1, -1}));
}

TEST(GroupedLinear, NeedsNoRoutingForOneExpert) {
  const std::array<float, 4> x{1, 2, 3, 4};
  const std::array<float, 2> weight{10, 1};
  std::array<float, 2> out{};
  grouped_linear({.x = floats(x, {2, 2}), .weights = {floats(weight, {1, 1, 2})}}, floats(out, {2, 1}));
  EXPECT_EQ(out, (std::array<float, 2>{12, 34}));
}

}  // namespace
}  // namespace tilewright
