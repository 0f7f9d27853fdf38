// The dialects' conversions, against the formats' definitions, and their functions, against fp64.
#include <algorithm>
#include <bit>

#include "gpu/support.h"
#include "support/formats.h"

namespace tilewright::test {
namespace {

constexpr std::array kFormats = {DType::BFloat16, DType::Float16, DType::Float8E4M3, DType::Float8E4M3Fnuz,
                                 DType::Float8E5M2};

class Floats : public testing::TestWithParam<const char*> {
 protected:
  void evaluate(std::vector<float> x) {
    x.resize((x.size() + 255) / 256 * 256);
    narrowed.resize(x.size());
    widened.resize(x.size());
    functions.resize(x.size());
    const std::array<void*, 4> arguments = {x.data(), narrowed.data(), widened.data(), functions.data()};
    run(emulator::test_gpu(GetParam()), test_kernel("floats"), static_cast<int>(x.size() / 256), 256, 0, arguments);
  }

  std::vector<std::array<uint32_t, 7>> narrowed;
  std::vector<std::array<float, 5>> widened;
  std::vector<std::array<float, 18>> functions;
};

TEST_P(Floats, EveryPatternWidensExactly) {
  evaluate(std::vector<float>(1 << 16));
  for (size_t f = 0; f < kFormats.size(); ++f) {
    for (uint32_t bits = 0; bits >> 8 * size_of(kFormats[f]) == 0; ++bits) {
      ASSERT_TRUE(same_value(widened[bits][f], value_of_pattern(kFormats[f], bits)))
          << to_text(kFormats[f]) << " " << bits;
    }
  }
}

TEST_P(Floats, NarrowingRoundsToNearestEven) {
  for (size_t f = 0; f < kFormats.size(); ++f) {
    const DType dtype = kFormats[f];
    const auto value = [&](uint32_t bits) { return static_cast<float>(value_of_pattern(dtype, bits)); };
    std::vector<float> x, expected;
    const auto expect = [&](float given, float rounded) {
      x.insert(x.end(), {given, -given});
      expected.insert(expected.end(), {rounded, -rounded});
    };
    uint32_t bits = 0;
    for (; std::isfinite(value(bits + 1)); ++bits) {
      const float middle = value(bits) + (value(bits + 1) - value(bits)) / 2;
      expect(std::nextafter(middle, 0.F), value(bits));
      expect(middle, value(bits + bits % 2));
      expect(std::nextafter(middle, value(bits + 1)), value(bits + 1));
    }
    for (const float huge : {std::numeric_limits<float>::max(), static_cast<float>(kInf)})
      expect(huge, is_float8(dtype) ? value(bits) : kInf);
    expect(kNan, kNan);
    expect(std::bit_cast<float>(0x7FFFFFFF), kNan);
    evaluate(x);
    for (size_t n = 0; n < x.size(); ++n) {
      ASSERT_TRUE(same_value(value(narrowed[n][f]), expected[n])) << to_text(dtype) << " of " << x[n];
      ASSERT_EQ(narrowed[n][5], narrowed[n][0] | 0x3F800000);
      ASSERT_EQ(narrowed[n][6], narrowed[n][1] << 16 | 0x3C00);
    }
  }
}

TEST_P(Floats, FunctionsMatchFp64) {
  const std::vector<float> inputs = {-60, -2.5, -0.75, 1e-3, 0.3, 1.00001, 2.5, 3.5, 60};
  evaluate(inputs);
  for (size_t n = 0; n < inputs.size(); ++n) {
    using namespace std;  // NOLINT(google-build-using-namespace)
    const double x = inputs[n];
    const array expected = {exp(x),  exp2(x),  log(x),       log2(x), sin(x),  cos(x),  tanh(x), erf(x),    pow(x, 1.5),
                            sqrt(x), floor(x), nearbyint(x), abs(x),  exp2(x), tanh(x), 3 / x,   x * x - 1, x};
    for (size_t f = 0; f < expected.size(); ++f) {
      constexpr size_t kFastTanh = 14;
      if (same_value(functions[n][f], expected[f])) continue;
      EXPECT_NEAR(functions[n][f], expected[f], 0x1p-22 * (f == kFastTanh ? 1 : abs(expected[f])))
          << "function " << f << " of " << x;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, Floats, testing::Values("sm_80", "gfx942"), name_of);
INSTANTIATE_TEST_SUITE_P(Sycl, Floats, testing::ValuesIn(sycl_gpus()), name_of);

}  // namespace
}  // namespace tilewright::test
