// Interval arithmetic and its two users. A wrong bound drops keys silently, so these are the tests that matter most.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "expr/decode.h"
#include "expr/interval.h"
#include "expr/ranges.h"
#include "expr/tile_bounds.h"
#include "support/programs.h"

namespace tilewright::test {
namespace {

using expr::Interval;
using expr::IntRange;

/// A range for each input.
struct Box {
  Point low;
  Point high;

  Box(const Recipe& recipe, Random& random) : low{random.real(-4, 4)}, high{low.score + random.pick({0.0, 0.5, 6.0})} {
    for (size_t k = 0; k < low.indices.size(); ++k) {
      const auto draw = [&] {
        return random.chance(recipe.extreme / 2) ? extreme_integer(random)
                                                 : random.between(-recipe.length / 2, recipe.length);
      };
      const int64_t first = draw();
      const int64_t second = random.chance(0.5) ? draw() : first ^ random.between(0, 3);
      low.indices[k] = std::min(first, second);
      high.indices[k] = std::max(first, second);
    }
  }

  /// Often a corner, or next to zero.
  Point inside(Random& random) const {
    Point point{std::clamp(random.pick<Real>({low.score, high.score, 0, random.real(-4, 10)}), low.score, high.score)};
    for (size_t k = 0; k < low.indices.size(); ++k) {
      const int64_t least = low.indices[k];
      const int64_t most = high.indices[k];
      point.indices[k] =
          std::clamp(random.pick({least, most, random.between(-1, 1), random.between(least, most)}), least, most);
    }
    return point;
  }
};

/// A third of the recipes also cast values to doubles and to narrow dtypes.
Recipe add_casts(Recipe recipe, Random& random) {
  recipe.casts = random.pick({0.0, 0.0, 0.25});
  return recipe;
}

TEST(Intervals, HoldEveryValueOfEveryNode) {
  Share informative;
  for_each_seed(15000, [&](Random& random) {
    const Recipe recipe = add_casts(any_recipe(random), random);
    const RandomFunction drawn(recipe, random);
    const Runner run{drawn.function.parameters, any_precision(random)};
    const Program program = lowered(drawn, Purpose::CheckedValue, Heads::One);
    SCOPED_TRACE(drawn.describe());

    expr::Graph graph;
    std::vector<Expr> ends;
    const auto source = [&](const Node& node, const Interval&) {
      if (node.op == Op::Load) return Interval::everything(node.type);
      return Interval{graph.leaf(Op::RowTerm, node.type, node.slot), graph.leaf(Op::ColumnTerm, node.type, node.slot)};
    };
    for (const Interval& interval : bound(graph, program, source)) {
      ends.insert(ends.end(), {interval.low, interval.high});
    }
    const Program bounds = graph.finish(ends);
    const auto inputs_at = [&](const Point& point) {
      Values values = {Value::of(static_cast<double>(point.score) / kScale), {}, Value::of(kScale)};
      for (size_t k = values.size(); k < point.indices.size(); ++k) values.push_back({point.indices[k]});
      return values;
    };

    for (int boxes = 0; boxes < 4; ++boxes) {
      const Box box(recipe, random);
      const Values limits = run.outputs(bounds, {}, inputs_at(box.low), inputs_at(box.high));
      for (int points = 0; points < 12; ++points) {
        const Point point = box.inside(random);
        const Values values = run.nodes(program, point);
        for (size_t n = 0; n < values.size(); ++n) {
          const Type type = program.nodes[n].type;
          ASSERT_EQ(bounds.output(2 * n).type, type);
          ASSERT_EQ(bounds.output(2 * n + 1).type, type);
          const Real low = as_real(limits[2 * n], type);
          const Real high = as_real(limits[2 * n + 1], type);
          const Real value = as_real(values[n], type);
          if (arity(program.nodes[n].op) > 0) informative.count(high - low < (type == Type::Bool ? 1 : 1e9));
          ASSERT_TRUE(std::isnan(low) || std::isnan(high) || (low <= value && value <= high))
              << "node " << n << " (operation " << static_cast<int>(program.nodes[n].op) << ") is " << value
              << ", outside [" << low << ", " << high << "], at " << point << " from " << box.low << " to " << box.high;
        }
      }
    }
  });
  informative.expect_above(0.5, "intervals said anything");
}

TEST(RangeAnalysis, NeverMissesAWideIntegerOrAFault) {
  Share narrow;
  Share safe;
  for_each_seed(6000, [&](Random& random) {
    const Recipe recipe = add_casts(any_recipe(random), random);
    const RandomFunction drawn(recipe, random);
    const Runner run{drawn.function.parameters, any_precision(random)};
    const Heads heads = any_heads(random);
    const Program checked = lowered(drawn, Purpose::CheckedValue, heads);
    SCOPED_TRACE(drawn.describe());

    const Box box(recipe, random);
    expr::Domain domain{.precision = run.precision};
    for (size_t k = 0; k < domain.inputs.size(); ++k) domain.inputs[k] = {box.low.indices[k], box.high.indices[k]};
    domain.elements = [&](const TensorView& view) {
      const Tensor& tensor = drawn.captures[&view - run.parameters.captures.data()];
      IntRange range = tensor.size() == 0 ? IntRange{} : IntRange{tensor.integer(0), tensor.integer(0)};
      for (int64_t n = 0; n < tensor.size(); ++n) {
        range = {std::min(range.low, tensor.integer(n)), std::max(range.high, tensor.integer(n))};
      }
      return range;
    };
    const auto [fits_int32, narrow_but_for_loads, may_fault] = expr::RangeAnalysis(checked).run(run.parameters, domain);
    narrow.count(fits_int32);
    safe.count(!may_fault);

    // Kernels use the verdict on the checked program for the other purposes too.
    const std::array programs = {checked, lowered(drawn, Purpose::Value, heads),
                                 lowered(drawn, Purpose::Derivative, heads)};
    for (int points = 0; points < 12; ++points) {
      const Point point = box.inside(random);
      ASSERT_TRUE(may_fault || run.outputs(checked, point)[1].bits == 0) << point;
      for (size_t p = 0; fits_int32 && p < programs.size(); ++p) {
        const Values values = run.nodes(programs[p], point);
        for (size_t n = 0; n < values.size(); ++n) {
          ASSERT_TRUE(programs[p].nodes[n].type != Type::Int || std::in_range<int32_t>(values[n].bits))
              << "node " << n << " of program " << p << " is " << values[n].bits << ", at " << point;
        }
      }
    }
  });
  narrow.expect_above(0.4, "functions fitted int32");
  safe.expect_above(0.4, "functions were free of faults");
}

TEST(TileBounds, NeverHideAVisiblePairOrAFaultNorShowAHiddenPair) {
  Share hidden_tiles;
  Share full_tiles;
  for_each_seed(15000, [&](Random& random) {
    const Recipe recipe = add_casts({Role::Mask, Type::Bool, static_cast<int>(random.between(2, 5)),
                                     random.pick({40, 300}), random.pick({0.0, 0.1, 0.5})},
                                    random);
    const RandomFunction drawn(recipe, random);
    const Runner run{drawn.function.parameters, any_precision(random)};
    const Heads heads = any_heads(random);
    const expr::Hoisted mask = hoist(lowered(drawn, Purpose::CheckedValue, heads), heads);
    const Program judge = bound_tile(mask);
    SCOPED_TRACE(drawn.describe());

    for (int tiles = 0; tiles < 6; ++tiles) {
      const Point corner = random_point(recipe, random);
      const auto terms_along = [&](const Program& terms, Input axis) {
        std::vector<Values> all(random.between(1, 6));
        Point point = corner;
        for (Values& values : all) {
          values = run.outputs(terms, point);
          point[axis] += random.pick({1, 1, 1, 5});
          if (heads == Heads::Mixed) point[Input::Head] = random.between(0, 3);
        }
        return all;
      };
      const std::vector<Values> rows = terms_along(mask.rows, Input::Row);
      const std::vector<Values> columns = terms_along(mask.columns, Input::Column);
      const Values verdicts = run.outputs(judge, {}, extremes(mask.rows, rows), extremes(mask.columns, columns));
      const bool hidden = hidden_tiles.count(verdicts[expr::kMayBeVisible].bits == 0);
      const bool full = full_tiles.count(verdicts[expr::kAllVisible].bits != 0);
      ASSERT_FALSE(hidden && full) << corner;
      for (size_t n = 0; (hidden || full) && n < rows.size() * columns.size(); ++n) {
        const Values pair = run.outputs(mask.pairs, {}, rows[n / columns.size()], columns[n % columns.size()]);
        ASSERT_EQ(pair[0].bits != 0, full) << "pair " << n << " of the tile at " << corner;
        ASSERT_EQ(pair[1].bits, 0) << "pair " << n << " of the tile at " << corner << " faults";
      }
    }
  });
  hidden_tiles.expect_above(0.25, "tiles were found hidden");
  full_tiles.expect_above(0.25, "tiles were found visible");
}

/// Checks the bounds of a tile of a few pairs at the origin, of which the first is known to be visible or hidden.
void expect_first_pair(bool visible, const std::function<Expr(Expr, Expr)>& rule) {
  const Function mask = make_mask([&](Expr, Expr, Expr i, Expr j) { return rule(i, j); });
  const expr::Hoisted parts = hoist(lower(mask.definition->program(), Purpose::Value, Heads::One), Heads::One);
  const Runner run{mask.parameters, Precision::Single};
  Point next;
  next[Input::Row] = next[Input::Column] = 1;
  const std::vector rows = {run.outputs(parts.rows, {}), run.outputs(parts.rows, next)};
  const std::vector columns = {run.outputs(parts.columns, {}), run.outputs(parts.columns, next)};
  ASSERT_EQ(run.outputs(parts.pairs, {}, rows[0], columns[0])[0].bits != 0, visible);
  const Values verdicts =
      run.outputs(bound_tile(parts), {}, extremes(parts.rows, rows), extremes(parts.columns, columns));
  EXPECT_EQ(verdicts[visible ? expr::kMayBeVisible : expr::kAllVisible].bits != 0, visible);
}

TEST(TileBounds, RoundAsTheMaskDoes) {
  // Nothing bounds a sine, so these have constant bounds. In fp64 both comparisons would go the other way.
  expect_first_pair(false, [](Expr i, Expr j) { return (sin(i - j) < 2) * 0.25 + 0.5 < 0.75000001; });
  expect_first_pair(true, [](Expr i, Expr j) {
    const Expr one = to_float(sin(i - j) < 2);
    const Expr root = sqrt(one + one + one + one + one + one);
    return root * root > 6;
  });
}

TEST(TileBounds, AllowForANanAtOneEnd) {
  expect_first_pair(false, [](Expr i, Expr j) { return sqrt(i + j - 1) < 5; });
}

TEST(RangeAnalysis, Int32CastsAreRemovableOnlyWhereNothingWraps) {
  const Program program =
      lower(expr::decode("i;int;mul 2 1;wrap_int32 1;j;lt 2 1", Role::Mask)->program(), Purpose::Value, Heads::One);
  expr::Domain domain;
  domain.inputs.fill({0, 1000});
  EXPECT_TRUE(expr::RangeAnalysis(program).run({.ints = {1 << 21}}, domain).fits_int32);
  EXPECT_FALSE(expr::RangeAnalysis(program).run({.ints = {1 << 22}}, domain).fits_int32);
  EXPECT_EQ(expr::remove_32_bit_narrowing(program).nodes.size(), program.nodes.size() - 1);
}

TEST(RangeAnalysis, KeepsNanFromNarrowIntegers) {
  const Program program = lower(expr::decode("float;to_int 1", Role::Score)->program(), Purpose::Value, Heads::One);
  EXPECT_TRUE(expr::RangeAnalysis(program).run({.floats = {1}}, {}).fits_int32);
  EXPECT_FALSE(expr::RangeAnalysis(program).run({.floats = {NAN}}, {}).fits_int32);
}

}  // namespace
}  // namespace tilewright::test
