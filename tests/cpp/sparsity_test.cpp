// Tile skipping through the public API: it drops no visible key, and it does skip what common masks hide.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "expr/decode.h"
#include "expr/tile_bounds.h"
#include "support/formats.h"
#include "support/instruction_sets.h"
#include "support/programs.h"
#include "tilewright/attention.h"

namespace tilewright::test {
namespace {

Tensor zeros(DType dtype, const std::vector<int64_t>& shape) {
  Tensor tensor(dtype, shape);
  std::fill_n(tensor.view().address(), tensor.size() * size_of(dtype), 0);
  return tensor;
}

/// With all scores zero, lse gives the number of keys that a row sees, and out the sum of their values.
struct Seen {
  int64_t count = 0;
  double sum = 0;
};

/// Nothing if the call reports a fault.
std::optional<std::vector<Seen>> reveal(const AttentionInputs& inputs) {
  const TensorView& query = inputs.query;
  const Tensor out(query.dtype, {query.sizes[0], query.sizes[1], query.sizes[2], 1});
  const Tensor lse(DType::Float32, {query.sizes[0], query.sizes[1], query.sizes[2]});
  try {
    attention(inputs, {out, lse});
  } catch (const std::out_of_range&) {
    return std::nullopt;
  }
  std::vector<Seen> rows(lse.size());
  for (int64_t n = 0; n < lse.size(); ++n) {
    const double count = std::round(std::exp(lse.real(n)));
    rows[n] = {static_cast<int64_t>(count), out.real(n) * count};
  }
  return rows;
}

/// Nothing if rounding or a fault leaves one of the row's pairs open.
std::optional<Seen> reference_row(const RandomFunction& mask, Point point, const Tensor& values) {
  Seen seen;
  for (int64_t& j = point[Input::Column] = 0; j < values.size(); ++j) {
    const Sample sample = Reference{mask, Precision::Single}(point);
    if (!sample.known || sample.may_fault) return std::nullopt;
    if (sample.value != 0) seen = {seen.count + 1, seen.sum + values.real(j)};
  }
  return seen;
}

/// Most random masks ignore the row or the column, which leaves the bounds nothing to get wrong.
RandomFunction two_dimensional_mask(const Recipe& recipe, Random& random) {
  while (true) {
    RandomFunction drawn(recipe, random);
    int visible = 0;
    for (int n = 0; n < 32; ++n) visible += Reference{drawn}(random_point(recipe, random)).value != 0 ? 1 : 0;
    const Program& program = drawn.function.definition->program();
    if (program.reads(Input::Row) && program.reads(Input::Column) && visible % 32 != 0) return drawn;
  }
}

double percent_before(const std::string& explanation, const std::string& words) {
  const size_t end = explanation.find("% " + words);
  return std::stod(explanation.substr(explanation.rfind(' ', end)));
}

double percent_hidden_by_bounds(const Function& mask, int64_t length) {
  constexpr int64_t kTile = 64;
  const expr::Hoisted parts = hoist(lower(mask.definition->program(), Purpose::Value, Heads::One), Heads::One);
  const Program judge = bound_tile(parts);
  const Runner run{mask.parameters, Precision::Single};
  const auto tiles_along = [&](const Program& terms, Input axis) {
    std::vector<Values> tiles;
    for (Point point; point[axis] < length;) {
      std::vector<Values> samples;
      for (; std::ssize(samples) < kTile; ++point[axis]) samples.push_back(run.outputs(terms, point));
      tiles.push_back(extremes(terms, samples));
    }
    return tiles;
  };
  const std::vector<Values> columns = tiles_along(parts.columns, Input::Column);
  double hidden = 0;
  for (const Values& row : tiles_along(parts.rows, Input::Row)) {
    for (const Values& column : columns) {
      hidden += run.outputs(judge, {}, row, column)[expr::kMayBeVisible].bits == 0 ? 1 : 0;
    }
  }
  return 100 * hidden / static_cast<double>(columns.size() * columns.size());
}

class Sparsity : public OnEachInstructionSet {};

TEST_P(Sparsity, RandomMasksShowExactlyTheirVisibleKeys) {
  Share skipping;
  Share referenced;
  for_each_seed(250, [&](Random& random) {
    const bool long_keys = random.chance(0.15);
    const int64_t keys = long_keys ? random.pick({1024, 2048, 3200}) + random.between(-2, 2) : random.between(65, 400);
    const int64_t heads = random.pick({1, 1, 2, 3});
    const int64_t queries = random.pick({random.between(1, 5), random.between(60, 300), keys / heads});
    const int64_t batch = queries < 300 ? 2 : 1;
    const Recipe recipe{Role::Mask,
                        Type::Bool,
                        static_cast<int>(random.between(1, 4)),
                        std::max(keys, queries),
                        random.pick({0.0, 0.3}),
                        random.pick({0.0, 0.0, 0.3}),
                        0.3,
                        0.8};
    const RandomFunction mask = two_dimensional_mask(recipe, random);
    const Tensor query = zeros(own_dtype(), {batch, heads, queries, 1});
    const Tensor key = zeros(own_dtype(), {1, 1, keys, 1});
    const Tensor value(own_dtype(), {1, 1, keys, 1});
    for (int64_t j = 0; j < keys; ++j) value.set_real(j, static_cast<double>(random.between(-128, 128)));
    SCOPED_TRACE(mask.describe() + "\nquery " + testing::PrintToString(query.view().sizes) + ", keys " +
                 std::to_string(keys));

    // As a score of 0 or -inf, the same rule is applied to every pair, with no bounds.
    const Function score{expr::decode(mask.text + ";score;float_literal -inf;where 3 2 1", Role::Score),
                         mask.function.parameters};
    const AttentionInputs masked{query, key, value, mask.function, {}};
    const auto actual = reveal(masked);
    const auto unbounded = reveal({query, key, value, {}, score});
    ASSERT_EQ(actual.has_value(), unbounded.has_value()) << "only one of the two calls found a fault";
    if (!actual) return;
    skipping.count(percent_before(explain_attention(masked), "of pairs skipped") > 5);

    const auto check = [&](int64_t row, const Seen& expected) {
      ASSERT_EQ((*actual)[row].count, expected.count) << "row " << row;
      ASSERT_NEAR((*actual)[row].sum, expected.sum, std::ldexp(2 * std::abs(expected.sum), -fraction_bits(own_dtype())))
          << "row " << row;
    };
    for (int64_t row = 0; row < query.size() && !HasFailure(); ++row) check(row, (*unbounded)[row]);
    for (int n = 0; n < 3; ++n) {
      Point point;
      const int64_t row = random.between(0, query.size() - 1);
      point[Input::Batch] = row / queries / heads;
      point[Input::Head] = row / queries % heads;
      point[Input::Row] = row % queries;
      point[Input::QueryLength] = queries;
      point[Input::KeyLength] = keys;
      const std::optional<Seen> expected = reference_row(mask, point, value);
      if (referenced.count(expected.has_value())) check(row, *expected);
    }
  });
  skipping.expect_above(0.2, "masks skipped anything");
  referenced.expect_above(0.5, "rows were decided by the reference");
}

TEST_P(Sparsity, KeyTermsMayDifferByBatchAndHeadAndHoldNan) {
  constexpr int64_t kLength = 300;
  Random random(0);
  const Tensor query = zeros(own_dtype(), {2, 2, kLength, 1});
  const Tensor key = zeros(own_dtype(), {1, 1, kLength, 1});
  const Tensor first_row(DType::Float32, {2, 2, kLength});
  for (int64_t n = 0; n < first_row.size(); ++n) {
    first_row.set_real(n, random.chance(0.02) ? kNan : static_cast<double>(n * 3 / 4 % kLength));
  }
  const Function mask = make_mask([&](Expr b, Expr h, Expr i, Expr j) { return i >= load(first_row, {b, h, j}); });
  const std::vector<Seen> actual = reveal({query, key, key, mask}).value();
  const std::vector<double> firsts = first_row.reals();
  for (int64_t row = 0; row < query.size(); ++row) {
    const auto begin = firsts.begin() + (row - row % kLength);
    const auto reached = [&](double first) { return static_cast<double>(row % kLength) >= first; };
    ASSERT_EQ(actual[row].count, std::count_if(begin, begin + kLength, reached)) << "row " << row;
  }
}

TEST_P(Sparsity, CommonMasksAreDecidedByBoundsAlone) {
  constexpr int64_t kLength = 4096;
  constexpr int64_t kBlock = 128;
  const Tensor rows = zeros(own_dtype(), {1, 1, kLength, 8});
  const Tensor documents(DType::Int64, {kLength});
  for (int64_t n = 0; n < kLength; ++n) documents.set_bits(n, n / 410);
  const Tensor blocks(DType::Bool, {kLength / kBlock, kLength / kBlock});
  for (int64_t n = 0; n < blocks.size(); ++n) blocks.set_bits(n, n % 5 == 0 ? 1 : 0);

  // A panel of up to 64 rows and a chunk of 16 keys blur each edge of a mask by at most 80 keys, which is 2%.
  const auto expect = [&](const char* name, double hidden, int edges, const std::function<Expr(Expr, Expr)>& rule) {
    const Function mask = make_mask([&](Expr, Expr, Expr i, Expr j) { return rule(i, j); });
    const std::string text = explain_attention({rows, rows, rows, mask});
    SCOPED_TRACE(std::string(name) + "\n" + text);
    EXPECT_NEAR(percent_before(text, "of pairs skipped"), hidden, 0.5 + 2 * edges);
    EXPECT_LE(percent_before(text, "masked one by one"), 2 * edges);
    EXPECT_NE(text.find("32-bit integers\n"), std::string::npos) << "64-bit or checked";
    // The kernel also trims hidden keys after running the mask on them, so the figures above prove less than this.
    EXPECT_NEAR(percent_hidden_by_bounds(mask, kLength), hidden, 0.5 + 2 * edges);
  };
  expect("causal", 50, 1, [](Expr i, Expr j) { return j <= i + key_length() - query_length(); });
  expect("window", 94, 2, [](Expr i, Expr j) { return i >= j && i - j < 256; });
  expect("two-sided window", 94, 2, [](Expr i, Expr j) { return abs(i - j) <= 128; });
  expect("float window", 94, 2, [](Expr i, Expr j) { return abs(i / 64 - j / 64) <= 2; });
  expect("prefix", 47, 1, [](Expr i, Expr j) { return where(j < 1024, true, j <= i); });
  expect("documents", 90, 2, [&](Expr i, Expr j) { return load(documents, {i}) == load(documents, {j}); });
  expect("chunks", 87.5, 0, [](Expr i, Expr j) { return floor_div(i, 512) == floor_div(j, 512); });
  expect("stripes", 75, 8, [](Expr i, Expr j) { return (i - j) % 1024 < 256; });
  expect("block table", 80, 0, [&](Expr i, Expr j) { return load(blocks, {floor_div(i, kBlock), j >> 7}); });
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(Sparsity);

}  // namespace
}  // namespace tilewright::test
