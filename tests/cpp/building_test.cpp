// The two ways to build a function, text and C++ lambdas: their errors and their size limit.
#include <gmock/gmock.h>

#include "expr/decode.h"
#include "support/programs.h"
#include "tilewright/attention.h"

namespace tilewright::test {
namespace {

using expr::decode;
using expr::kMaxOperations;

auto complains(const char* words) { return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(words)); }

std::string repeated(const std::string& text, size_t count) {
  std::string all;
  for (size_t n = 0; n < count; ++n) all += text;
  return all;
}

TEST(Text, ErrorsNameTheInstruction) {
  for (const auto& [text, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"", "instruction 0 \"\" is unknown"},
           {"i;cube 1", "instruction 1 \"cube 1\" is unknown"},
           {"i;neg", "lacks a number"},
           {"i;neg -1", "lacks a number"},
           {"int_literal 9223372036854775808", "lacks a number"},
           {"float_literal 1.5x", "lacks a number"},
           {"i;neg 1 1", "has too many operands"},
           {"i;neg 0", "does not exist"},
           {"i;neg 2", "does not exist"},
           {"tensor float 9", "a rank of at most 8"},
           {"tensor complex 1", "needs a kind"},
           {"tensor float 0", "cannot be the result"},
           {"tensor float 0;neg 1", "without indexing it"},
           {"i;load 1", "not a tensor"},
           {"tensor float 2;i;load 2 1", "lacks a number"},
           {"tensor float 1;score;load 2 1", "is not an integer"},
           {"score;i;and 2 1", "take bools or integers"},
           {"score;not 1", "takes a bool or an integer"}}) {
    EXPECT_THAT([text = text] { decode(text, Role::Score); }, complains(words)) << text;
  }
  EXPECT_THAT([] { decode("i;j;sub 2 1", Role::Mask); }, complains("mask must give a bool"));
  EXPECT_THAT([] { decode("score;i;lt 2 1", Role::Mask); }, complains("mask cannot read the score"));
}

TEST(Text, DamageIsRefusedOrLeavesAFunctionThatLowers) {
  Share refused;
  for_each_seed(3000, [&](Random& random) {
    const Recipe recipe = any_recipe(random);
    std::string text = RandomFunction(recipe, random).text;
    text.replace(random.bits() % text.size(), random.between(0, 2), random.pick({"", " ", ";", "1", "2", "9", "-"}));
    SCOPED_TRACE(text);
    std::shared_ptr<const expr::Definition> definition;
    try {
      definition = decode(text, recipe.role);
    } catch (const std::invalid_argument& error) {
      EXPECT_THAT(error.what(), testing::ContainsRegex("^(mask|score|expression)"));
    }
    if (refused.count(definition == nullptr)) return;
    EXPECT_EQ(lower(definition->program(), Purpose::CheckedValue, Heads::One).outputs.size(), 2);
  });
  refused.expect_above(0.5, "texts were refused");
}

TEST(Text, EqualTextsShareADefinition) {
  EXPECT_EQ(decode("i;j;lt 2 1", Role::Mask), decode("i;j;lt 2 1", Role::Mask));
  EXPECT_NE(decode("i;j;lt 2 1", Role::Mask), decode("i;j;lt 2 1", Role::Score));
}

TEST(Text, RescoreChainsScoreFunctions) {
  const auto definition = decode("score;i;add 2 1;rescore 1;score;mul 1 1", Role::Score);
  Point point{1.5};
  point[Input::Row] = 2;
  const Program program = lower(definition->program(), Purpose::Value, Heads::One);
  EXPECT_EQ(Runner({}, Precision::Single).outputs(program, point)[0].real(), 3.5 * 3.5);
}

TEST(SizeLimit, LongerFunctionsAreRefused) {
  EXPECT_THAT([] { decode("i" + repeated(";neg 1", kMaxOperations), Role::Score); }, complains("more than 8192"));
  EXPECT_THAT([] { decode("i" + repeated(";gelu 1", kMaxOperations - 1), Role::Score); }, complains("primitives"));
  const auto growing = [](Expr x, Expr, Expr, Expr, Expr) {
    for (size_t n = 0; n < 1000 * kMaxOperations; ++n) x = tanh(x);
    return x;
  };
  EXPECT_THAT([&] { make_score(growing); }, complains("too large"));
}

TEST(SizeLimit, AMaskAtTheLimitRuns) {
  // Each step uses the last twice, so a pass that walked a tree instead of a graph would never end.
  constexpr size_t kSteps = (kMaxOperations - 8) / 4;
  const std::string text = "i;j;sub 2 1" + repeated(";add 1 1;j;sub 2 1;min 1 4", kSteps) + ";i;j;lt 2 1;lt 4 2;or 2 1";
  constexpr int64_t kLength = 80;
  const Tensor rows(DType::Float32, {1, 1, kLength, 1});
  const Tensor out(DType::Float32, {1, 1, kLength, 1});
  const Tensor lse(DType::Float32, {1, 1, kLength});
  for (int64_t n = 0; n < kLength; ++n) rows.set_real(n, 0);
  attention({rows, rows, rows, {decode(text, Role::Mask)}}, {out, lse});
  for (int64_t i = 0; i < kLength; ++i) {
    double visible = 0;
    for (int64_t j = 0; j < kLength; ++j) {
      int64_t x = i - j;
      for (size_t n = 0; n < kSteps; ++n) x = std::min(x, static_cast<int64_t>(2 * static_cast<uint64_t>(x) - j));
      visible += i < j || x < j ? 1 : 0;
    }
    EXPECT_NEAR(std::exp(lse.real(i)), visible, 1e-3) << i;
  }
}

TEST(Lambdas, CapturesAreTheDistinctTensorsInOrderOfFirstUse) {
  const Tensor first(DType::Int8, {4});
  const Tensor second(DType::Float32, {4});
  const Function score = make_score([&](Expr x, Expr, Expr, Expr i, Expr j) {
    for (const Tensor& table : {first, second, first}) x = x + load(table, {i}) - load(table, {j});
    return x;
  });
  ASSERT_EQ(score.parameters.captures.size(), 2);
  EXPECT_EQ(score.parameters.captures[0].data, first.view().data);
  EXPECT_EQ(score.parameters.captures[1].data, second.view().data);
}

TEST(Lambdas, MistakesAreExplained) {
  const Tensor table(DType::Bool, {4, 4});
  const auto mask = [](const std::function<Expr(Expr)>& body) {
    return [=] { make_mask([&](Expr, Expr, Expr i, Expr) { return body(i); }); };
  };
  EXPECT_THAT(mask([](Expr i) { return i + 1; }), complains("mask must give a bool"));
  EXPECT_THAT(mask([&](Expr i) { return load(table, {i}); }), complains("2 dimensions, but 1 indices"));
  EXPECT_THAT(mask([&](Expr i) { return load(table, {i, i / 2}); }), complains("index 1"));
  EXPECT_THAT(mask([](Expr i) { return i < floor_div(1, 0); }), complains("division by zero"));
  const auto leak = [&](Expr outer) {
    mask([&](Expr inner) { return inner < outer; })();
    return true;
  };
  EXPECT_THAT(mask(leak), complains("used in another"));
  EXPECT_THAT([] { key_length(); }, complains("only inside the body"));
}

}  // namespace
}  // namespace tilewright::test
