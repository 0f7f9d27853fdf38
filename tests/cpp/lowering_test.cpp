// From text to the programs that kernels run: values, faults, hoisting and derivatives.
#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "support/formats.h"
#include "support/programs.h"

namespace tilewright::test {
namespace {

constexpr int kPoints = 12;

TEST(Lowering, KeepsValuesAndReportsExactlyTheFaultsThatMatter) {
  Share compared;
  Share faulted;
  for_each_seed(20000, [&](Random& random) {
    const Recipe recipe = any_recipe(random);
    const RandomFunction drawn(recipe, random);
    const Runner run{drawn.function.parameters, any_precision(random)};
    const Heads heads = any_heads(random);
    const Program plain = lowered(drawn, Purpose::Value, heads);
    const Program checked = lowered(drawn, Purpose::CheckedValue, heads);
    const Type type = plain.output(0).type;
    SCOPED_TRACE(drawn.describe());
    for (int n = 0; n < kPoints; ++n) {
      const Point point = random_point(recipe, random);
      const Values outputs = run.outputs(checked, point);
      const Sample sample = Reference{drawn, run.precision}(point);
      if (faulted.count(outputs[1].bits != 0)) {
        ASSERT_TRUE(sample.may_fault) << "a fault was reported that cannot reach the result, at " << point;
        continue;
      }
      compared.count(sample.known);
      // With no fault reported, the value must not depend on what a bad index or divisor gives.
      for (const int64_t garbage : {0, 1, -77}) {
        const Sample expected = sample.may_fault ? Reference{drawn, run.precision, garbage}(point) : sample;
        for (const Value value : {outputs[0], run.outputs(plain, point)[0]}) {
          ASSERT_TRUE(expected.allows(as_real(value, type)))
              << as_real(value, type) << " is not " << expected << ", at " << point;
        }
      }
    }
  });
  compared.expect_above(0.8, "values were decided by the reference");
  faulted.expect_above(0.03, "points faulted");
}

TEST(Hoisting, SplitsByWhatVariesAndKeepsEveryBit) {
  for_each_seed(2000, [&](Random& random) {
    const Recipe recipe = any_recipe(random);
    const RandomFunction drawn(recipe, random);
    const Runner run{drawn.function.parameters, any_precision(random)};
    const Heads heads = any_heads(random);
    const Program whole = lowered(drawn, random.pick({Purpose::CheckedValue, Purpose::Derivative}), heads);
    const expr::Hoisted parts = hoist(whole, heads);
    SCOPED_TRACE(drawn.describe());
    for (int n = 0; n < kPoints; ++n) {
      // Each part runs where all that it must not read is different.
      Point point = random_point(recipe, random);
      Point other = random_point(recipe, random);
      Point row = point;
      Point column = point;
      row.score = column.score = other.score;
      row[Input::Column] = other[Input::Column];
      column[Input::Row] = other[Input::Row];
      if (heads == Heads::Mixed) column[Input::Head] = other[Input::Head];
      other.score = point.score;

      Values row_terms = run.outputs(parts.rows, row);
      const Values elsewhere = run.outputs(parts.rows, column);
      for (size_t k = 0; k < row_terms.size(); ++k) row_terms[k] = parts.uniform[k] ? elsewhere[k] : row_terms[k];
      const Values actual = run.outputs(parts.pairs, other, row_terms, run.outputs(parts.columns, column));
      const Values expected = run.outputs(whole, point);
      for (size_t k = 0; k < expected.size(); ++k) {
        const Type type = whole.output(k).type;
        ASSERT_TRUE(same_value(as_real(actual[k], type), as_real(expected[k], type)))
            << "output " << k << ", " << point;
      }
    }
  });
}

/// The slope of `at(step)` at 0, or NaN where it is not smooth enough for differences to give one.
template <class At>
Real finite_difference(const At& at) {
  constexpr Real kStep = 0x1p-24L;
  const Sample middle = at(0);
  const Real left = (middle.value - at(-kStep).value) / kStep;
  const Real right = (at(kStep).value - middle.value) / kStep;
  const bool smooth =
      middle.slack < 1e-11 && std::abs(left) < 1e6 && std::abs(left - right) < 1e-4 * (1 + std::abs(left));
  return middle.known && !middle.may_fault && !middle.singular && smooth ? (left + right) / 2 : kNan;
}

Recipe smooth_recipe(Random& random) {
  return {.depth = static_cast<int>(random.between(1, 5)), .extreme = 0, .unguarded = 0.1};
}

TEST(Derivatives, ByTheScoreMatchFiniteDifferences) {
  Share sloped;
  for_each_seed(4000, [&](Random& random) {
    const Recipe recipe = smooth_recipe(random);
    const RandomFunction drawn(recipe, random);
    const Program program = lowered(drawn, Purpose::Derivative, any_heads(random));
    SCOPED_TRACE(drawn.describe());
    for (int n = 0; n < kPoints / 2; ++n) {
      const Point point = random_point(recipe, random);
      const Real expected =
          finite_difference([&](Real step) { return Reference{drawn}({point.score + step, point.indices}); });
      sloped.count(std::abs(expected) > 1e-3);
      if (std::isnan(expected)) continue;
      const Values outputs = Runner{drawn.function.parameters, Precision::Double}.outputs(program, point);
      ASSERT_TRUE(Reference{drawn}(point).allows(outputs[0].real())) << point;
      ASSERT_NEAR(outputs[1].real(), expected, 1e-6 * (1 + std::abs(expected))) << point;
    }
  });
  sloped.expect_above(0.2, "points had a slope");
}

TEST(Derivatives, ByACapturedElementMatchFiniteDifferences) {
  Share sloped;
  for_each_seed(5000, [&](Random& random) {
    const Recipe recipe = smooth_recipe(random);
    const RandomFunction drawn(recipe, random);
    SCOPED_TRACE(drawn.describe());
    for (int capture = 0; capture < std::ssize(drawn.captures); ++capture) {
      const Tensor& tensor = drawn.captures[capture];
      if (!is_floating(tensor.view().dtype) || tensor.size() == 0) continue;
      const Program program = lowered(drawn, Purpose::CaptureGradients, any_heads(random), std::array{capture});
      const Point point = random_point(recipe, random);
      const Values outputs = Runner{drawn.function.parameters, Precision::Double}.outputs(program, point);
      std::map<int64_t, double> gradient = {{random.between(0, tensor.size() - 1), 0}};
      for (size_t k = 0; k < outputs.size(); k += 2) gradient[outputs[k + 1].bits] += outputs[k].real() / kUpstream;
      for (const auto& entry : gradient) {
        ASSERT_TRUE(entry.first >= 0 && entry.first < tensor.size()) << entry.first;
        const Real expected = finite_difference(
            [&](Real step) { return Reference{drawn, Precision::Double, 0, capture, entry.first, step}(point); });
        sloped.count(std::abs(expected) > 1e-3);
        if (std::isnan(expected)) continue;
        ASSERT_NEAR(entry.second, expected, 1e-6 * (1 + std::abs(expected))) << "capture " << capture << ", " << point;
      }
    }
  });
  sloped.expect_above(0.15, "elements had a slope");
}

/// The value and the derivative at one score.
std::array<double, 2> derive(Expr (*body)(Expr), double score) {
  const Function function = make_score([&](Expr x, Expr, Expr, Expr, Expr) { return body(x); });
  const Program program = lower(function.definition->program(), Purpose::Derivative, Heads::One);
  const Values outputs = Runner{function.parameters, Precision::Single}.outputs(program, {score});
  return {outputs[0].real(), outputs[1].real()};
}

TEST(Derivatives, IgnoreWhatWhereDiscards) {
  const std::array<double, 2> zeros = {0, 0};
  EXPECT_EQ(derive([](Expr x) { return where(x > 0, sqrt(x), 0); }, -1), zeros);
  EXPECT_EQ(derive([](Expr x) { return sqrt(relu(x)); }, -1), zeros);
  EXPECT_EQ(derive([](Expr x) { return pow(max(x, 0), 0.3); }, -1), zeros);
  EXPECT_EQ(derive([](Expr x) { return exp(where(x > 0, x, -kInf) * 2); }, -1), zeros);
}

TEST(Derivatives, StayFiniteWhereActivationsSaturate) {
  using Activation = Expr (*)(Expr);
  for (const Activation activation : std::array<Activation, 6>{sigmoid, softplus, silu, gelu, gelu_tanh, tanh}) {
    EXPECT_NEAR(derive(activation, -1000)[1], 0, 1e-30);
    const auto [value, slope] = derive(activation, 1000);
    EXPECT_EQ(slope, value == 1000 ? 1 : 0);
  }
}

TEST(Lowering, DividesARoundedScoreExactly) {
  for (int n = 1; n < 100; ++n) ASSERT_EQ(derive([](Expr x) { return floor(x) % 41; }, 41 * n + 0.5)[0], 0) << n;
}

}  // namespace
}  // namespace tilewright::test
