// The public attention API on every instruction set.
#include "tilewright/attention.h"

#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "support/attention_case.h"
#include "support/formats.h"
#include "support/instruction_sets.h"

namespace tilewright::test {
namespace {

/// How far a result may stray. Every dtype pays for the fp32 or fp64 dot products and exponentials; the narrow ones
/// also round each probability or its gradient, and then the result. In fp64 the length of the sum shows too.
double tolerance(DType dtype, const Sum& sum) {
  if (dtype == DType::Float64) return (16 + std::sqrt(sum.terms)) * 0x1p-52 * sum.size();
  const double narrow = dtype == DType::Float32 ? 0 : std::ldexp(2, -fraction_bits(dtype));
  const double subnormal = dtype == DType::Float16 ? 0x1p-24 : 0;
  return (16 * 0x1p-23 + narrow) * sum.size() + subnormal;
}

void expect_same_bits(const AttentionCase::Results<Tensor>& actual, const AttentionCase::Results<Tensor>& expected) {
  for (const auto& [name, tensor] : actual) {
    const std::vector<double> ours = tensor.reals();
    const std::vector<double> theirs = expected.at(name).reals();
    EXPECT_EQ(std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(double)), 0) << name;
  }
}

class Attention : public OnEachInstructionSet {
 protected:
  static DType draw_dtype(Random& random) {
    if (is_for_bfloat16()) return DType::BFloat16;
    return random.pick({DType::Float32, DType::Float32, DType::BFloat16, DType::Float16, DType::Float64});
  }

  static void expect_matches_a_plain_loop(const AttentionShape& shape, Random& random) {
    const DType dtype = draw_dtype(random);
    const AttentionCase problem(shape, dtype, random);
    SCOPED_TRACE(problem.description);
    const auto expected = problem.expected();
    for (const auto& [name, tensor] : problem.run(random)) {
      EXPECT_TRUE(tensor.markers_intact()) << name;
      const std::vector<double> actual = tensor.reals();
      const std::vector<Sum>& sums = expected.at(name);
      for (size_t n = 0; n < sums.size(); ++n) {
        if (std::isinf(sums[n].value)) {
          ASSERT_EQ(actual[n], sums[n].value) << name << ", element " << n;
        } else {
          ASSERT_NEAR(actual[n], sums[n].value, tolerance(dtype, sums[n])) << name << ", element " << n;
        }
      }
    }
  }

  /// A row that sees one key is that key's value.
  static void expect_passes_every_pattern(DType stored, DType computed, int64_t queries) {
    constexpr int64_t kWidth = 256;
    const int64_t heads = size_of(stored) == 1 ? 1 : 256;
    const Tensor query(computed, {1, heads, queries, 1});
    const Tensor key(stored, {1, heads, 1, 1});
    const Tensor value(stored, {1, heads, 1, kWidth});
    const Tensor out(computed, {1, heads, queries, kWidth});
    for (int64_t n = 0; n < query.size(); ++n) query.set_bits(n, 0);
    for (int64_t n = 0; n < key.size(); ++n) key.set_bits(n, 0);
    for (int64_t n = 0; n < value.size(); ++n) value.set_bits(n, n);
    attention({query, key, value}, {out});
    for (int64_t n = 0; n < value.size(); ++n) {
      const double expected = value_of_pattern(stored, n);
      const double actual = out.real(n / kWidth * queries * kWidth + n % kWidth);
      // Instructions for bf16 take its subnormals for zero.
      const bool flushed = is_for_bfloat16() && std::abs(expected) < 0x1p-126 && actual == 0;
      ASSERT_TRUE(same_value(actual, expected) || flushed) << "pattern " << n << " gave " << actual;
    }
  }
};

TEST_P(Attention, MatchesAPlainLoopAroundEveryBlockSize) {
  for_each_seed(60, [](Random& random) {
    const auto near = [&](std::initializer_list<int64_t> sizes) { return random.pick(sizes) + random.between(-1, 1); };
    const int64_t batch = random.between(1, 2);
    const int64_t key_heads = random.between(1, 2);
    expect_matches_a_plain_loop({batch, random.chance(0.3) ? 1 : batch, key_heads * random.pick({1, 1, 2, 3}),
                                 key_heads, near({1, 2, 4, 8, 16, 32, 64}), near({1, 4, 16, 32, 64, 128, 256}),
                                 near({2, 8, 16, 32, 64}), near({2, 8, 16, 32, 64})},
                                random);
  });
}

TEST_P(Attention, MatchesAPlainLoopOnLongSequences) {
  for_each_seed(6, [](Random& random) {
    const int64_t queries = random.pick({1, 3, 257, 520});
    expect_matches_a_plain_loop({1, 1, 2, 1, queries, random.between(500, 1100), 8, 10}, random);
  });
}

TEST_P(Attention, MatchesAPlainLoopOnLargeHeads) {
  for_each_seed(6, [](Random& random) {
    const auto size = [&] { return random.pick({128, 191, 256, kMaxHeadSize - 1, kMaxHeadSize}); };
    expect_matches_a_plain_loop({1, 1, 1, 1, random.pick({1, 2, 33, 70}), 70, size(), size()}, random);
  });
}

TEST_P(Attention, ReadsEveryPatternOfTheNarrowFormats) {
  for (const int64_t queries : {1, 17}) {
    for (const DType stored : {DType::Float8E4M3, DType::Float8E4M3Fnuz, DType::Float8E5M2}) {
      expect_passes_every_pattern(stored, own_dtype(), queries);
    }
    for (const DType dtype : {DType::Float16, DType::BFloat16}) expect_passes_every_pattern(dtype, dtype, queries);
  }
}

TEST_P(Attention, ThreadCountNeverChangesBits) {
  for_each_seed(6, [](Random& random) {
    const int64_t queries = random.pick({2, 150, 300});
    const AttentionShape shape{2, random.between(1, 2), 2, 1, queries, queries == 2 ? 5000 : 300, 16, 16};
    AttentionCase problem(shape, draw_dtype(random), random);
    const int64_t seed = 7;
    problem.inputs.seed = TensorView(&seed, DType::Int64, {});
    problem.inputs.dropout = random.pick({0.0, 0.25});
    SCOPED_TRACE(problem.description);
    SpawningThreadPool alone(1);
    const auto expected = problem.run(random, {&alone});
    for (const int threads : {2, 3, 7}) {
      SpawningThreadPool pool(threads);
      ASSERT_NE(explain_attention(problem.inputs, {&pool}).find("threads: " + std::to_string(threads)),
                std::string::npos);
      expect_same_bits(problem.run(random, {&pool}), expected);
    }
  });
}

TEST_P(Attention, ThreadsMayShareAFunctionFromItsFirstUse) {
  for_each_seed(6, [](Random& random) {
    const AttentionCase problem({1, 1, 2, 2, 40, 100, 8, 8}, own_dtype(), random);
    std::vector<AttentionCase::Results<Tensor>> results(3);
    std::vector<std::thread> callers;
    callers.reserve(results.size());
    for (auto& result : results) {
      callers.emplace_back([&result, &problem, random]() mutable { result = problem.run(random); });
    }
    for (std::thread& caller : callers) caller.join();
    for (const auto& result : results) expect_same_bits(result, problem.run(random));
  });
}

INSTANTIATE_ON_EACH_INSTRUCTION_SET(Attention);

}  // namespace
}  // namespace tilewright::test
