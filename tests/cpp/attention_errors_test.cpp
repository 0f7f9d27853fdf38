// Bad arguments to the public attention API.
#include <gmock/gmock.h>

#include "support/tensor.h"
#include "tilewright/tilewright.h"

namespace tilewright::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class BadArguments : public testing::Test {
 protected:
  /// A valid call, which each check spoils in one way.
  struct Call {
    AttentionInputs in;
    AttentionOutputs out;
    AttentionGradients grad;
  };
  using Change = std::function<void(Call&)>;

  TensorView zeros(const std::vector<int64_t>& shape, DType dtype = DType::Float32) {
    const Tensor& tensor = read_.emplace_back(dtype, shape);
    for (int64_t n = 0; n < tensor.size(); ++n) tensor.set_bits(n, 0);
    return tensor;
  }

  TensorView list(std::initializer_list<int64_t> entries, const std::vector<int64_t>& shape = {}) {
    const TensorView view = zeros(shape.empty() ? std::vector{std::ssize(entries)} : shape, DType::Int64);
    std::copy(entries.begin(), entries.end(), static_cast<int64_t*>(view.data));
    return view;
  }

  TensorView blank(const std::vector<int64_t>& shape, DType dtype = DType::Float32) {
    return written_.emplace_back(dtype, shape);
  }

  template <class Error = std::invalid_argument>
  void expect_refused(const char* complaint, const Change& change, bool backward = false) {
    written_.clear();
    const std::vector<int64_t> rows = {1, 6, 5};
    const std::vector<int64_t> queries = {1, 6, 5, 8};
    const std::vector<int64_t> keys = {1, 2, 7, 8};
    Call call{{zeros(queries), zeros(keys), zeros(keys)},
              {backward ? zeros(queries) : blank(queries), backward ? zeros(rows) : blank(rows)},
              {zeros(queries), {}, blank(queries), blank(keys), blank(keys), blank(rows)}};
    change(call);
    const auto run = [&] {
      backward ? attention_backward(call.in, call.out, call.grad) : attention(call.in, call.out);
    };
    EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr(complaint)));
    for (const Tensor& tensor : written_) EXPECT_TRUE(tensor.untouched()) << complaint;
  }

 private:
  std::vector<Tensor> read_;
  std::vector<Tensor> written_;
};

TEST_F(BadArguments, Operands) {
  expect_refused("value is missing", [&](Call& c) { c.in.value = {}; });
  expect_refused("query must have 4 dimensions", [&](Call& c) { c.in.query = zeros({6, 5, 8}); });
  expect_refused("query must have dtype", [&](Call& c) { c.in.query.dtype = DType::Int32; });
  expect_refused("key has dtype float16", [&](Call& c) { c.in.key.dtype = DType::Float16; });
  expect_refused("value has dtype bfloat16", [&](Call& c) { c.in.value.dtype = DType::BFloat16; });
  expect_refused("key is on GPU 1", [&](Call& c) { c.in.key.device = {DeviceType::Gpu, 1}; });
  expect_refused("key has head size 9", [&](Call& c) { c.in.key = zeros({1, 2, 7, 9}); });
  expect_refused("value has head size 577", [&](Call& c) { c.in.value = zeros({1, 2, 7, 577}); });
  expect_refused("key has 4 heads", [&](Call& c) { c.in.key = c.in.value = zeros({1, 4, 7, 8}); });
  expect_refused("key has batch 2", [&](Call& c) { c.in.key = c.in.value = zeros({2, 2, 7, 8}); });
  expect_refused("value must have the batch, heads and length", [&](Call& c) { c.in.value = zeros({1, 2, 6, 8}); });
}

TEST_F(BadArguments, Options) {
  expect_refused("sinks must have shape [6]", [&](Call& c) { c.in.sinks = zeros({2}); });
  expect_refused("dropout must lie in", [&](Call& c) { c.in.dropout = 1.5; });
  expect_refused("dropout needs a seed", [&](Call& c) { c.in.dropout = 0.5; });
  expect_refused("seed must have dtype int64", [&](Call& c) { c.in.seed = zeros({1}); });
  expect_refused("key_scale must have one element", [&](Call& c) { c.in.key_scale = zeros({2}); });
  expect_refused("key_splits must not be negative", [&](Call& c) { c.in.key_splits = -1; });
}

TEST_F(BadArguments, Functions) {
  const TensorView table = zeros({7});
  const Function score = make_score([&](Expr x, Expr, Expr, Expr, Expr j) { return x + load(table, {j}); });
  expect_refused("mask was built as a score", [&](Call& c) { c.in.mask = score; });
  expect_refused("score takes 1 tensors", [&](Call& c) { c.in.score.definition = score.definition; });
  expect_refused("another kind of tensor", [&](Call& c) { c.in.score = {score.definition, {{zeros({7, 1})}}}; });
}

TEST_F(BadArguments, Sequences) {
  expect_refused("query_offsets must have dtype", [&](Call& c) { c.in.query_offsets = zeros({2}); });
  expect_refused("key_lengths must have 1 entries", [&](Call& c) { c.in.key_lengths = list({1, 2}); });
  expect_refused<std::out_of_range>("query_offsets[2] is 3", [&](Call& c) { c.in.query_offsets = list({0, 5, 3}); });
  expect_refused<std::out_of_range>("key_offsets[1] is 8", [&](Call& c) { c.in.key_offsets = list({0, 8}); });
  expect_refused<std::out_of_range>("key_lengths[0] is -1", [&](Call& c) { c.in.key_lengths = list({-1}); });
  expect_refused<std::out_of_range>("key_starts[0] is 8", [&](Call& c) { c.in.key_starts = list({8}); });
  expect_refused<std::out_of_range>("page_table[0,1] is 1", [&](Call& c) { c.in.page_table = list({0, 1}, {1, 2}); });
}

TEST_F(BadArguments, Outputs) {
  expect_refused("out is missing", [&](Call& c) { c.out.out = {}; });
  expect_refused("out must have shape [1,6,5,8]", [&](Call& c) { c.out.out = blank({1, 6, 4, 8}); });
  expect_refused("out must have last stride 1", [&](Call& c) { c.out.out.strides = {240, 40, 1, 5}; });
  expect_refused("out is written, so it cannot be broadcast", [&](Call& c) { c.out.out.strides[1] = 0; });
  expect_refused("lse must have dtype float32", [&](Call& c) { c.out.lse = blank({1, 6, 5}, DType::Float64); });
  expect_refused("max_scores must have shape", [&](Call& c) { c.out.max_scores = blank({1, 6, 4}); });
}

TEST_F(BadArguments, Gradients) {
  const auto expect = [&](const char* complaint, const Change& change) { expect_refused(complaint, change, true); };
  expect("lse is missing", [&](Call& c) { c.out.lse = {}; });
  expect("grad_out must have shape", [&](Call& c) { c.grad.out = zeros({1, 6, 5, 7}); });
  expect("delta is missing", [&](Call& c) { c.grad.delta = {}; });
  expect("the gradient of key must have shape", [&](Call& c) { c.grad.key = blank({1, 6, 7, 8}); });
  expect("the gradient of sinks is wanted", [&](Call& c) { c.grad.sinks = blank({6}); });
  expect("score has 0 captures", [&](Call& c) { c.grad.captures = {blank({7})}; });
  expect("no backward pass with a page_table", [&](Call& c) { c.in.page_table = list({0}, {1, 1}); });
}

TEST_F(BadArguments, ViewsAndInstructionSets) {
  const auto says = [](const char* complaint) { return ThrowsMessage<std::invalid_argument>(HasSubstr(complaint)); };
  EXPECT_THAT([] { TensorView(nullptr, DType::Float32, {2, -1}); }, says("must not be negative"));
  EXPECT_THAT([] { TensorView(nullptr, DType::Float32, {1, 1, 1, 1, 1, 1, 1, 1, 1}); }, says("at most 8 dimensions"));
  EXPECT_THAT([] { cpu::select_instruction_set("avx3"); }, says(std::string(cpu::instruction_set()).c_str()));
}

TEST_F(BadArguments, ABadIndexOnAWorkerReachesTheCallerAndNamesThePair) {
  const TensorView rows = zeros({1, 1, 1000, 16});
  const TensorView table = zeros({1000});
  AttentionInputs inputs{rows, rows, rows};
  inputs.score = make_score([&](Expr x, Expr, Expr, Expr i, Expr j) { return x + load(table, {(i == 700) + j}); });
  SpawningThreadPool pool(3);
  const auto run = [&] { attention(inputs, {blank({1, 1, 1000, 16})}, {&pool}); };
  EXPECT_THAT(run, ThrowsMessage<std::out_of_range>(HasSubstr("i=700 j=999")));
  inputs.mask = make_mask([](Expr, Expr, Expr i, Expr j) { return j <= i; });
  EXPECT_NO_THROW(run());
}

}  // namespace
}  // namespace tilewright::test
