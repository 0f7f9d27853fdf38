// The matmul and rows engines on every instruction set, including those that only an emulator without Python can run.
#include <cmath>

#include "support/sums.h"
#include "tilewright/moe.h"
#include "tilewright/rows.h"

namespace tilewright::test {
namespace {

using Engines = WithRandomSizes;

TEST_P(Engines, GroupedProductsAndTheirGradientsMatchFp64) {
  for_each_seed(24, [](Random& random) {
    const DType dtype = draw_dtype(random);
    const int64_t experts = random.between(1, 3), rows = near(random, {2, 8, 33, 100});
    const int64_t depth = near(random, {4, 32, 64, 260, 513, 1070}), columns = near(random, {3, 16, 64});
    const Tensor x = filled({dtype, {rows, depth}}, random), upstream = filled({dtype, {rows, columns}}, random);
    const bool along_depth = random.chance(0.5);
    const Tensor stored = filled({dtype, {experts, columns, depth}}, random);
    TensorView weights = stored;
    if (!along_depth) weights.strides = {columns * depth, 1, columns};
    const Tensor ids(DType::Int32, {rows, 1});
    for (int64_t r = 0; r < rows; ++r) ids.set_bits(r, random.between(0, experts - 1));

    const Tensor out(dtype, {rows, columns}), x_gradient(dtype, {rows, depth}),
        gradient(dtype, {experts, columns, depth});
    const GroupedLinear linear{.x = x, .weights = {weights}, .routing = {.expert_ids = ids}};
    grouped_linear(linear, out);
    grouped_linear_backward(linear, {.out = upstream, .x = x_gradient, .weights = gradient});

    std::vector<Expected> outs(out.size()), x_gradients(x.size()), gradients(gradient.size());
    const std::vector<double> xs = x.reals(), ws = stored.reals(), ups = upstream.reals();
    for (int64_t at = 0; at < rows * columns; ++at) {
      const int64_t r = at / columns, c = at % columns, expert = ids.integer(r);
      for (int64_t d = 0; d < depth; ++d) {
        const double weight = ws[weights.offset(expert, c, d)];
        outs[at].add(xs[r * depth + d] * weight);
        x_gradients[r * depth + d].add(ups[at] * weight);
        gradients[(expert * columns + c) * depth + d].add(ups[at] * xs[r * depth + d]);
      }
    }
    expect_close(out, outs, "out");
    expect_close(x_gradient, x_gradients, "gradient of x");
    expect_close(gradient, gradients, "gradient of weights");
  });
}

TEST_P(Engines, GatesNormsAndRotaryMatchFp64) {
  for_each_seed(16, [](Random& random) {
    const DType dtype = draw_dtype(random);
    const int64_t rows = random.between(1, 3), pairs = near(random, {2, 8, 32, 600}), width = 2 * pairs;
    const auto matrix = [&] { return Tensor(dtype, {rows, width}, random, 1); };
    const Tensor x = filled(matrix(), random), up = filled(matrix(), random), weight = filled({dtype, {width}}, random);
    const Tensor cos = filled({dtype, {pairs}}, random), sin = filled({dtype, {pairs}}, random);
    const bool interleaved = random.chance(0.5);

    const Tensor activated = matrix(), normed = matrix(), turned = matrix();
    gated({named_gate("swiglu"), x, up}, activated);
    rms_norm({.input = x, .weight = weight, .eps = 0.01}, {normed});
    rotary({.input = x, .out = turned, .cos = cos, .sin = sin, .interleaved = interleaved});

    std::vector<Expected> gates(x.size()), norms(x.size()), turns(x.size());
    for (int64_t first = 0; first < x.size(); first += width) {
      double squares = 0;
      for (int64_t n = first; n < first + width; ++n) squares += x.real(n) * x.real(n);
      for (int64_t n = first; n < first + width; ++n) {
        gates[n].add(x.real(n) / (1 + std::exp(-x.real(n))) * up.real(n));
        norms[n].add(x.real(n) / std::sqrt(squares / static_cast<double>(width) + 0.01) * weight.real(n - first));
      }
      for (int64_t p = 0; p < pairs; ++p) {
        const int64_t a = first + (interleaved ? 2 * p : p), b = a + (interleaved ? 1 : pairs);
        turns[a].add(x.real(a) * cos.real(p));
        turns[a].add(-x.real(b) * sin.real(p));
        turns[b].add(x.real(a) * sin.real(p));
        turns[b].add(x.real(b) * cos.real(p));
      }
    }
    expect_close(activated, gates, "swiglu");
    expect_close(normed, norms, "rms_norm");
    expect_close(turned, turns, "rotary");
  });
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(Engines);

}  // namespace
}  // namespace tilewright::test
