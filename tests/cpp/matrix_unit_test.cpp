// Whole products on each matrix unit that runs here, the software model of AMX included.
#include "cpu/units/matrix_unit.h"

#include <gmock/gmock.h>

#include <vector>

#include "core/scalar.h"
#include "support/instruction_sets.h"
#include "support/random.h"

namespace tilewright::test {
namespace {

using cpu::Order;
using cpu::Update;

constexpr uint32_t kNanPair = 0x7FC07FC0;
constexpr float kMarker = 77;

double dot_of(uint32_t a, uint32_t b) {
  return double{std::bit_cast<float>(a << 16)} * std::bit_cast<float>(b << 16) +
         double{std::bit_cast<float>(a & 0xFFFF0000)} * std::bit_cast<float>(b & 0xFFFF0000);
}

/// NaN surrounds A and B, and markers surround C.
struct Problem {
  Problem(Random& random, int lanes)
      : order(random.pick({Order::RowMajor, Order::DepthMajor})),
        update(random.pick({Update::Store, Update::Add, Update::RescaleAndAdd})),
        rows(random.pick({2, 6, 16, 32, 48}) + static_cast<int>(random.between(-1, 1))),
        vectors(static_cast<int>(random.between(1, 5))),
        columns(vectors * lanes),
        depth(random.pick({1, 16, 32, 128, 256}) + static_cast<int>(random.between(-1, 1))),
        a_stride((order == Order::RowMajor ? depth : rows) + 3),
        stride(columns + 5),
        a((order == Order::RowMajor ? rows : depth) * a_stride, kNanPair),
        b(depth * stride, kNanPair),
        c((rows + 1) * stride, kMarker),
        factors(columns) {
    const auto pair = [&] {
      return BFloat16(random.real(-1, 1)).bits | uint32_t{BFloat16(random.real(-1, 1)).bits} << 16;
    };
    for (int k = 0; k < depth; ++k) {
      for (int m = 0; m < rows; ++m) left(m, k) = pair();
      for (int n = 0; n < columns; ++n) b[k * stride + n] = pair();
    }
    for (float& factor : factors) factor = static_cast<float>(random.real(0, 1));
  }

  uint32_t& left(int row, int k) { return a[order == Order::RowMajor ? row * a_stride + k : k * a_stride + row]; }

  /// From this row and this word on.
  std::vector<float> multiply(const cpu::MatrixUnit& unit, int row = 0, int word = 0) {
    std::vector<float> result = c;
    const ptrdiff_t offset = order == Order::RowMajor ? row * a_stride + word : word * a_stride + row;
    unit.multiply({a.data() + offset, a_stride, b.data() + word * stride, stride, result.data() + row * stride, stride,
                   rows - row, vectors, depth - word, update, factors.data(), word},
                  order);
    return result;
  }

  Order order;
  Update update;
  int rows, vectors, columns, depth;
  ptrdiff_t a_stride, stride;
  std::vector<uint32_t> a, b;
  std::vector<float> c, factors;
};

class MatrixUnit : public OnEachInstructionSet {
 protected:
  void SetUp() override {
    OnEachInstructionSet::SetUp();
    unit = cpu::matrix_unit();
    if (unit == nullptr) GTEST_SKIP() << "it has no matrix unit";
  }

  static inline const cpu::MatrixUnit* unit = nullptr;
};

TEST_P(MatrixUnit, MatchesFp64AndTouchesNothingElse) {
  for_each_seed(60, [](Random& random) {
    Problem problem(random, unit->lanes);
    const std::vector<float> result = problem.multiply(*unit);
    for (int at = 0; at < std::ssize(result); ++at) {
      const auto m = static_cast<int>(at / problem.stride);
      const auto n = static_cast<int>(at % problem.stride);
      if (m == problem.rows || n >= problem.columns) {
        ASSERT_EQ(result[at], kMarker);
        continue;
      }
      double sum =
          problem.update == Update::Store ? 0 : kMarker * (problem.update == Update::Add ? 1.0 : problem.factors[n]);
      for (int k = 0; k < problem.depth; ++k) sum += dot_of(problem.left(m, k), problem.b[k * problem.stride + n]);
      ASSERT_NEAR(result[at], sum, 0x1p-22 * (std::abs(sum) + problem.depth)) << m << ", " << n;
    }
  });
}

TEST_P(MatrixUnit, BitsDependOnNeitherOtherRowsNorSkippedZeros) {
  for_each_seed(40, [](Random& random) {
    Problem problem(random, unit->lanes);
    const auto row = static_cast<int>(random.between(0, problem.rows - 1));
    const auto word = static_cast<int>(random.between(0, problem.depth));
    std::fill_n(problem.b.begin(), word * problem.stride, 0);
    std::vector<float> whole = problem.multiply(*unit);
    std::fill_n(whole.begin(), row * problem.stride, kMarker);
    ASSERT_EQ(problem.multiply(*unit, row, word), whole);
  });
}

TEST_P(MatrixUnit, TheSelfTestWarnsOfOneWrongSum) {
  cpu::MatrixUnit faulty = *unit;
  faulty.multiply = [](const cpu::PairProduct& product, Order order) {
    unit->multiply(product, order);
    if (order == Order::DepthMajor) product.c[(product.rows - 1) * product.c_stride] += 1;
  };
  testing::internal::CaptureStderr();
  EXPECT_TRUE(cpu::passes_self_test(*unit));
  EXPECT_FALSE(cpu::passes_self_test(faulty));
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings, testing::HasSubstr("failed their self-test"));
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(MatrixUnit);

}  // namespace
}  // namespace tilewright::test
