// Tables of blocks through the public API.
#include "tilewright/blocks.h"

#include <gmock/gmock.h>

#include "core/scalar.h"
#include "support/instruction_sets.h"
#include "support/reference.h"

namespace tilewright::test {
namespace {

using expr::Input;

/// Nothing if rounding or a fault leaves a pair open.
std::optional<std::vector<double>> reference_states(const RandomFunction& mask, const BlockGrid& grid, int64_t heads) {
  const int64_t rows = ceil_div(grid.query_length, grid.block_queries);
  const int64_t columns = ceil_div(grid.key_length, grid.block_keys);
  std::vector<double> states(heads * rows * columns, -1);
  Point point;
  point[Input::QueryLength] = grid.query_length;
  point[Input::KeyLength] = grid.key_length;
  for (int64_t& h = point[Input::Head]; h < heads; ++h) {
    for (int64_t& i = point[Input::Row] = 0; i < grid.query_length; ++i) {
      for (int64_t& j = point[Input::Column] = 0; j < grid.key_length; ++j) {
        const Sample sample = Reference{mask, Precision::Single}(point);
        if (!sample.known || sample.may_fault) return std::nullopt;
        double& state = states[(h * rows + i / grid.block_queries) * columns + j / grid.block_keys];
        const double own = sample.value != 0 ? 2 : 0;
        state = state < 0 || state == own ? own : 1;
      }
    }
  }
  return states;
}

std::vector<double> entries(const Tensor& tensor) {
  std::vector<double> values(tensor.size());
  for (int64_t n = 0; n < tensor.size(); ++n) values[n] = static_cast<double>(tensor.integer(n));
  return values;
}

using Blocks = OnEachInstructionSet;
INSTANTIATE_ON_EACH_INSTRUCTION_SET(Blocks);

TEST_P(Blocks, RandomMasksAreClassifiedExactly) {
  int with_partial_blocks = 0;
  for_each_seed(150, [&](Random& random) {
    const BlockGrid grid{random.between(1, 50), random.between(1, 70), random.pick({1, 5, 16, 40}),
                         random.pick({1, 7, 16, 32})};
    const RandomFunction mask({.role = expr::Role::Mask, .result = Type::Bool, .length = 70, .unguarded = 0}, random);
    const auto expected = reference_states(mask, grid, 2);
    if (!expected) return;
    const Tensor states(DType::UInt8, {1, 2, ceil_div(grid.query_length, grid.block_queries),
                                       ceil_div(grid.key_length, grid.block_keys)});
    classify_blocks(mask.function, grid, states);
    EXPECT_EQ(entries(states), *expected) << mask.describe();
    with_partial_blocks += std::ranges::count(*expected, 1) > 0 ? 1 : 0;
  });
  EXPECT_GE(with_partial_blocks, 11 / test_divisor());
}

TEST(BlockLists, BecomeStatesAndReach) {
  const std::vector<int32_t> counts = {2, 0};
  std::vector<int32_t> indices = {3, 1, -7, 99};
  const BlockList list{{counts.data(), DType::Int32, {1, 1, 2}}, {indices.data(), DType::Int32, {1, 1, 2, 2}}};
  const Tensor states(DType::UInt8, {1, 1, 2, 5});
  const Tensor reach(DType::Int32, {1, 1, 2, 2});
  tabulate_blocks(list, {}, {states, reach});
  EXPECT_THAT(entries(states), testing::ElementsAre(0, 1, 0, 1, 0, 0, 0, 0, 0, 0));
  EXPECT_THAT(entries(reach), testing::ElementsAre(1, 4, 5, 0));
  indices[0] = 5;
  EXPECT_THROW(tabulate_blocks(list, {}, {states, reach}), std::out_of_range);
}

}  // namespace
}  // namespace tilewright::test
