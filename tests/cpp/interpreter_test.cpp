// Each instruction set's interpreter: on random functions, on the edges of each operation, and in accuracy.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "expr/ranges.h"
#include "support/formats.h"
#include "support/grid.h"
#include "support/instruction_sets.h"

namespace tilewright::test {
namespace {

constexpr int kCapacity = cpu::Machine::kCapacity;

class Interpreter : public OnEachInstructionSet {};

Precision precision_of(DType dtype) { return dtype == DType::Float64 ? Precision::Double : Precision::Single; }

/// Which of a source's values belongs to an element of the grid.
int source_index(Layout layout, int element, int lanes) {
  if (layout == Layout::Grid) return element;
  if (layout == Layout::Scalar) return 0;
  return layout == Layout::PerRow ? element / lanes : element % lanes;
}

TEST_P(Interpreter, MatchesTheReferenceWithEveryLayout) {
  Share narrow;
  for_each_seed(1500, [&](Random& random) {
    const Recipe recipe = any_recipe(random);
    const RandomFunction drawn(recipe, random);
    const DType dtype = random.chance(0.1) ? DType::Float64 : own_dtype();
    const Program program = lowered(drawn, Purpose::CheckedValue, any_heads(random));
    expr::Domain domain{.elements = [](const TensorView& view) { return expr::range_of(view.dtype); },
                        .precision = precision_of(dtype)};
    domain.inputs.fill({0, recipe.length});
    const bool fits = expr::RangeAnalysis(program).run(drawn.function.parameters, domain).fits_int32;
    Grid grid(dtype, program, drawn.function.parameters, !narrow.count(fits && random.chance(0.7)));
    SCOPED_TRACE(drawn.describe());

    const int lanes = grid.machine.lanes();
    const int rows = random.pick({1, 2, 5, kCapacity / lanes});
    std::vector<Point> points(static_cast<size_t>(rows) * lanes);
    for (Point& point : points) point = random_point(recipe, random);
    for (int slot = 0; slot < expr::kInputCount; ++slot) {
      const auto input = static_cast<Input>(slot);
      const Layout layout = random.pick({Layout::Scalar, Layout::PerRow, Layout::PerLane, Layout::Grid});
      std::vector<Real> values(source_index(layout, rows * lanes - 1, lanes) + 1, kScale);
      for (size_t n = 0; n < values.size() && input != Input::Scale; ++n) {
        values[n] = input == Input::Score ? points[n].score / kScale : points[n][input];
      }
      for (int n = 0; n < rows * lanes; ++n) {
        const Real value = values[source_index(layout, n, lanes)];
        if (input == Input::Score) points[n].score = value * kScale;
        if (expr::type_of(input) == Type::Int) points[n][input] = static_cast<int64_t>(value);
      }
      grid.machine.input(input) = grid.source(values, expr::type_of(input), layout);
    }

    std::vector<char> copy(points.size() * grid.machine.output_bytes(0));
    const bool copied = random.chance(0.5);
    grid.machine.run(rows, copied ? copy.data() : nullptr);
    ASSERT_TRUE(!copied || std::memcmp(copy.data(), grid.machine.output(0), copy.size()) == 0);
    for (int checks = 0; checks < 24; ++checks) {
      const auto n = static_cast<int>(random.between(0, rows * lanes - 1));
      const Sample expected = Reference{drawn, domain.precision, checks}(points[n]);
      const bool faulted = grid.output(1, n) != 0;
      ASSERT_TRUE(faulted ? expected.may_fault : expected.allows(grid.output(0, n)))
          << grid.output(0, n) << (faulted ? " with a fault" : "") << " is not " << expected << ", at " << points[n];
    }
  });
  narrow.expect_above(0.3, "functions ran with 32-bit integers");
}

/// One operation on a row term and a column term.
Program single_operation(Op op, Type type) {
  Type result = op >= Op::Equal ? Type::Bool : type;
  if (op == Op::ToInt) result = Type::Int;
  if (op == Op::ToFloat) result = Type::Float;
  if (op == Op::ToDouble) result = Type::Double;
  return {{{.op = Op::RowTerm, .type = type},
           {.op = Op::ColumnTerm, .type = type},
           {.op = op, .type = result, .operands = {0, arity(op) > 1 ? 1 : -1, -1}}},
          {2}};
}

/// Calls `check(a, b, result)` for each pair of operands.
template <class Check>
void apply(DType dtype, Op op, Type type, bool wide, const std::vector<std::array<Real, 2>>& pairs, Check check) {
  const Parameters none;
  for (size_t first = 0; first < pairs.size() && !testing::Test::HasFailure(); first += kCapacity) {
    Grid grid(dtype, single_operation(op, type), none, wide);
    std::array<std::vector<Real>, 2> operands;
    for (size_t n = first; n < first + kCapacity; ++n) {
      for (const int side : {0, 1}) operands[side].push_back(pairs[std::min(n, pairs.size() - 1)][side]);
    }
    grid.machine.row_term(0) = grid.source(operands[0], type, Layout::Grid);
    grid.machine.column_term(0) = grid.source(operands[1], type, Layout::Grid);
    grid.machine.run(kCapacity / grid.machine.lanes());
    for (int n = 0; n < kCapacity && !testing::Test::HasFailure(); ++n) {
      check(operands[0][n], operands[1][n], grid.output(0, n));
    }
  }
}

void expect_scalar_semantics(DType dtype, Op op, Type type, bool wide, const std::vector<Real>& edges) {
  std::vector<std::array<Real, 2>> pairs;
  for (const Real a : edges) {
    for (const Real b : edges) {
      if (op != Op::WrapIndex || b >= 0) pairs.push_back({a, b});
    }
  }
  const Type result = single_operation(op, type).output(0).type;
  const auto value = [&](Real x) {
    return is_real(type) ? Value::of(static_cast<double>(x)) : Value{static_cast<int64_t>(x)};
  };
  apply(dtype, op, type, wide, pairs, [&](Real a, Real b, Real actual) {
    const Real expected = as_real(evaluate(op, type, {value(a), value(b)}, precision_of(dtype)), result);
    // Range analysis keeps these from the narrow interpreter.
    if (!wide && result == Type::Int && (std::abs(expected) >= 0x1p31 || std::isnan(a))) return;
    EXPECT_TRUE(same_value(actual, expected)) << "operation " << static_cast<int>(op) << " on " << a << " and " << b
                                              << " gave " << actual << ", not " << expected << (wide ? ", wide" : "");
  });
}

TEST_P(Interpreter, MatchesTheScalarSemanticsOnEdges) {
  std::vector<Real> narrow = {0};
  for (const Real x : {1.L, 2.L, 3.L, 7.L, 30.L, 31.L, 32.L, 33.L, 63.L, 64.L, 0x1p24L + 1, 0x1p31L - 2, 0x1p31L - 1}) {
    narrow.insert(narrow.end(), {x, -x});
  }
  std::vector<Real> wide = narrow;
  wide.insert(wide.end(), {0x1p31L, -0x1p31L, 0x1p32L, 0x1p53L + 1, 0x1p63L - 1, -0x1p63L + 1, -0x1p63L});
  std::vector<Real> reals = {kNan};
  for (const Real x : {0.F, 0x1p-149F, 0.49999997F, 0.5F, 1.F, 1.5F, 2.5F, 0x1p23F - 0.5F, 0x1p23F + 1, 0x1p31F - 128,
                       0x1p31F, 0x1p63F, 0x1.FFFFFEp127F, INFINITY}) {
    reals.insert(reals.end(), {x, -x});
  }
  std::vector<Real> doubles = reals;
  for (const double x : {0x1p-1074, 0.1, 0.49999999999999994, 1.7e9 + 0.25, 0x1p52 - 0.5, 0x1p52 + 1, 1e300}) {
    doubles.insert(doubles.end(), {x, -x});
  }
  for (const auto& [dtype, is_wide] : {std::pair{own_dtype(), false}, {own_dtype(), true}, {DType::Float64, true}}) {
    for (const Op op : {Op::ToFloat,   Op::Neg,        Op::Abs,   Op::Not,  Op::WrapIndex, Op::Add, Op::Sub, Op::Mul,
                        Op::FloorDiv,  Op::Mod,        Op::Pow,   Op::Min,  Op::Max,       Op::And, Op::Or,  Op::Xor,
                        Op::ShiftLeft, Op::ShiftRight, Op::Equal, Op::Less, Op::LessEqual}) {
      expect_scalar_semantics(dtype, op, Type::Int, is_wide, is_wide ? wide : narrow);
    }
    for (const Op op : {Op::WrapToUInt8, Op::WrapToInt8, Op::WrapToInt16, Op::WrapToInt32}) {
      expect_scalar_semantics(dtype, op, Type::Int, is_wide, is_wide ? wide : narrow);
    }
    for (const Op op : {Op::ToInt, Op::Neg, Op::Abs, Op::Floor, Op::Round, Op::Sqrt, Op::Add, Op::Sub, Op::Mul, Op::Div,
                        Op::Fmod, Op::Min, Op::Max, Op::Equal, Op::Less, Op::LessEqual}) {
      expect_scalar_semantics(dtype, op, Type::Float, is_wide, reals);
      if (is_wide) expect_scalar_semantics(dtype, op, Type::Double, true, doubles);
    }
    for (const Op op : {Op::RoundToFloat16, Op::RoundToBFloat16, Op::RoundToFloat32}) {
      expect_scalar_semantics(dtype, op, Type::Float, is_wide, reals);
    }
    if (is_wide) {
      expect_scalar_semantics(dtype, Op::ToDouble, Type::Int, true, wide);
      expect_scalar_semantics(dtype, Op::ToDouble, Type::Float, true, reals);
      expect_scalar_semantics(dtype, Op::ToFloat, Type::Double, true, doubles);
    }
    for (const Op op : {Op::ToInt, Op::Not, Op::And, Op::Or, Op::Xor}) {
      expect_scalar_semantics(dtype, op, Type::Bool, is_wide, {0, 1});
    }
  }
}

TEST_P(Interpreter, RoundsToTheNearestEven16BitFloat) {
  for (const auto& [op, format] :
       {std::pair{Op::RoundToFloat16, DType::Float16}, {Op::RoundToBFloat16, DType::BFloat16}}) {
    // Each input with its expected result: every midpoint of adjacent values, and the floats on both sides of it.
    std::vector<std::array<Real, 2>> cases;
    for (uint32_t bits = 0; std::isfinite(value_of_pattern(format, bits)); ++bits) {
      const double below = value_of_pattern(format, bits);
      const double above = value_of_pattern(format, bits + 1);
      const double spacing = std::isinf(above) ? below - value_of_pattern(format, bits - 1) : above - below;
      const auto midpoint = static_cast<float>(below + spacing / 2);
      cases.push_back({std::nextafter(midpoint, 0.F), below});
      cases.push_back({-midpoint, bits % 2 == 0 ? -below : -above});
      cases.push_back({std::nextafter(midpoint, INFINITY), above});
    }
    apply(own_dtype(), op, Type::Float, op == Op::RoundToBFloat16, cases,
          [](Real x, Real expected, Real actual) { ASSERT_EQ(actual, expected) << x; });
  }
}

struct Accuracy {
  const char* name;
  Op op;
  double ulps;
  /// Below this size, the error is judged as if the result had this size.
  double smallest = 0x1p-126;
};

TEST_P(Interpreter, ElementaryFunctionsAreWithinAFewUlps) {
  Random random(setting("TILEWRIGHT_TEST_SEED", 0));
  std::vector<std::array<Real, 2>> inputs;
  for (int64_t n = 0; n < 12000 * test_scale(); ++n) {
    const auto any = std::bit_cast<float>(static_cast<uint32_t>(random.bits()));
    const double near_a_root = std::numbers::pi / 2 * static_cast<double>(random.between(-6000, 6000));
    for (const double x :
         {double{any}, random.real(-2, 2), random.real(-11, 11), random.real(-160, 160), near_a_root}) {
      inputs.push_back({static_cast<float>(x)});
    }
  }
  for (const Real x :
       {0.F, 0x1p-149F, 0x1p-126F, 1.F, 88.72283F, 88.72284F, 128.F, 8192.F, 0x1.FFFFFEp127F, INFINITY, NAN}) {
    inputs.insert(inputs.end(), {{x}, {-x}});
  }
  for (const Accuracy& limit : {Accuracy{"exp", Op::Exp, 3},
                                {"exp2", Op::Exp2, 3},
                                {"log", Op::Log, 2},
                                {"log2", Op::Log2, 2.5},
                                {"sin", Op::Sin, 3, 0x1p-8},
                                {"cos", Op::Cos, 3, 0x1p-8},
                                {"tanh", Op::Tanh, 7},
                                {"erf", Op::Erf, 7}}) {
    double worst = 0;
    const Operation& exact = *find_operation(limit.name);
    apply(own_dtype(), limit.op, Type::Float, false, inputs, [&](Real x, Real, Real actual) {
      const Real expected = exact.on_reals(x, 0);
      if (same_value(actual, static_cast<float>(expected))) return;
      const Real ulp = std::ldexp(1.L, std::ilogb(std::max<Real>(std::abs(expected), limit.smallest)) - 23);
      const auto error = static_cast<double>(std::abs(actual - expected) / ulp);
      worst = std::max(worst, error);
      EXPECT_LE(error, limit.ulps) << limit.name << " of " << std::hexfloat << static_cast<double>(x);
    });
    RecordProperty(std::string(limit.name) + "_ulps", std::to_string(worst));
  }
}

TEST_P(Interpreter, PowersOfTwoAndSaturatedValuesAreExact) {
  // Masks floor and compare such values, so a last bit matters.
  const auto expect = [](Op op, const std::vector<std::array<Real, 2>>& pairs) {
    apply(own_dtype(), op, Type::Float, false, pairs, [](Real x, Real y, Real actual) { EXPECT_EQ(actual, y) << x; });
  };
  for (int n = -149; n < 128; ++n) {
    expect(Op::Exp2, {{Real(n), std::ldexp(1.L, n)}});
    expect(Op::Log2, {{std::ldexp(1.L, n), Real(n)}});
  }
  expect(Op::Exp, {{0, 1}, {-kInf, 0}});
  expect(Op::Log, {{1, 0}});
  expect(Op::Sin, {{0, 0}});
  for (const Op op : {Op::Tanh, Op::Erf}) expect(op, {{0, 0}, {10, 1}, {-10, -1}, {kInf, 1}, {-kInf, -1}});
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(Interpreter);

}  // namespace
}  // namespace tilewright::test
