#include "support/attention_case.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/scalar.h"
#include "support/formats.h"

namespace tilewright::test {
namespace {

constexpr double kCap = 1.5;
constexpr int64_t kBuckets = 5;

Sum dot(const double* a, const double* b, int64_t count) {
  Sum sum;
  for (int64_t n = 0; n < count; ++n) sum.add(a[n] * b[n], a[n] * b[n]);
  return sum;
}

void add_row(Sum* to, const double* row, int64_t count, double factor, double size) {
  for (int64_t n = 0; n < count; ++n) to[n].add(factor * row[n], size * row[n]);
}

Tensor blank(DType dtype, std::span<const int64_t> shape, Random& random, int dense_dims) {
  const std::vector<int64_t> sizes(shape.begin(), shape.end());
  return random.chance(0.3) ? Tensor(dtype, sizes) : Tensor(dtype, sizes, random, dense_dims);
}

}  // namespace

AttentionCase::AttentionCase(const AttentionShape& shape, DType dtype, Random& random) : shape_(shape) {
  const auto draw = [&](const char* name, DType type, std::initializer_list<int64_t> sizes) {
    const Tensor tensor = blank(type, sizes, random, random.chance(0.8) ? 1 : 0);
    for (int64_t n = 0; n < tensor.size(); ++n) tensor.set_real(n, random.real(-2, 2));
    return given_.emplace(name, tensor).first->second.view();
  };
  const auto [batch, key_batch, heads, key_heads, queries, keys, head_size, value_size] = shape;
  inputs.query = draw("query", dtype, {batch, heads, queries, head_size});
  inputs.key = draw("key", dtype, {key_batch, key_heads, keys, head_size});
  inputs.value = draw("value", dtype, {key_batch, key_heads, keys, value_size});
  if (random.chance(0.25)) inputs.sinks = draw("sinks", accumulator_of(dtype), {heads});
  draw("bias", accumulator_of(dtype), {heads, kBuckets});
  draw("grad_out", dtype, {batch, heads, queries, value_size});
  draw("grad_lse", accumulator_of(dtype), {batch, heads, queries});
  inputs.scale = random.pick({1.0, 1.0, 0.5, -1.0}) / std::sqrt(head_size);
  inputs.key_splits = random.pick({0, 0, 0, 1, 3});
  description = concat(dtype, " query ", inputs.query, ", value ", inputs.value, ", scale ", *inputs.scale, ", ",
                       inputs.key_splits, " key splits", inputs.sinks ? ", sinks" : "");
  choose_mask(random);
  choose_score(random);
}

void AttentionCase::choose_mask(Random& random) {
  const int64_t shift = shape_.keys - shape_.queries;
  const int64_t width = random.between(1, 70);
  const auto use = [&](const char* name, auto rule) {
    description += concat(", ", name);
    visible_ = rule;
    inputs.mask = make_mask([&](Expr, Expr h, Expr i, Expr j) { return rule(h, i, j); });
  };
  switch (random.between(0, 4)) {
    case 0: return use("causal", [=](auto, auto i, auto j) { return j <= i + shift; });
    case 1: return use("window", [=](auto h, auto i, auto j) { return j <= i + shift && i + shift - j < width + h; });
    case 2: return use("scattered", [=](auto h, auto i, auto j) { return (i * j + h) % 3 == 1; });
    default: visible_ = [](int64_t, int64_t, int64_t) { return true; };
  }
}

void AttentionCase::choose_score(Random& random) {
  capped_ = random.chance(0.3);
  biased_ = random.chance(0.3);
  if (!capped_ && !biased_) return;
  description += concat(capped_ ? ", capped" : "", biased_ ? ", biased" : "");
  inputs.score = make_score([&](Expr x, Expr, Expr h, Expr i, Expr j) {
    if (capped_) x = kCap * tanh(x / kCap);
    return biased_ ? x + load(given_.at("bias"), {h, (i + 2 * j) % kBuckets}) : x;
  });
}

AttentionCase::Results<Tensor> AttentionCase::run(Random& random, const Context& context) const {
  Results<Tensor> results;
  const auto like = [&](const char* name, const char* model) {
    const TensorView& view = given_.at(model);
    const int dense_dims = view.rank == 4 ? 1 : (view.rank == 2 ? 2 : 0);
    return results.emplace(name, blank(view.dtype, view.shape(), random, dense_dims)).first->second.view();
  };
  const AttentionOutputs outputs{like("out", "grad_out"), like("lse", "grad_lse"), like("max_scores", "grad_lse")};
  attention(inputs, outputs, context);
  AttentionGradients gradients{given_.at("grad_out"), given_.at("grad_lse"),   like("dquery", "query"),
                               like("dkey", "key"),   like("dvalue", "value"), like("delta", "grad_lse")};
  if (inputs.sinks) gradients.sinks = like("dsinks", "sinks");
  if (biased_) gradients.captures = {like("dbias", "bias")};
  attention_backward(inputs, outputs, gradients, context);
  return results;
}

AttentionCase::Results<std::vector<Sum>> AttentionCase::expected() const {
  Results<std::vector<double>> in;
  Results<std::vector<Sum>> sums;
  for (const auto& [name, tensor] : given_) sums["d" + name].resize((in[name] = tensor.reals()).size());
  sums["out"] = sums["dgrad_out"];
  sums["lse"] = sums["max_scores"] = sums["delta"] = sums["dgrad_lse"];
  const auto [batch, key_batch, heads, key_heads, queries, keys, head_size, value_size] = shape_;
  const double scale = *inputs.scale;

  struct Pair {
    int64_t key_row;
    int64_t bucket;
    double score;
    double slope;
  };
  const double* key = in["key"].data();
  const double* value = in["value"].data();
  const double* bias = in["bias"].data();
  Sum* dkey = sums["dkey"].data();
  Sum* dvalue = sums["dvalue"].data();
  Sum* dbias = sums["dbias"].data();
  for (int64_t row = 0; row < batch * heads * queries; ++row) {
    const int64_t i = row % queries;
    const int64_t h = row / queries % heads;
    const int64_t first_key = (row / queries / heads % key_batch * key_heads + h / (heads / key_heads)) * keys;
    const double* query = in["query"].data() + row * head_size;
    const double* grad_out = in["grad_out"].data() + row * value_size;
    const double sink = inputs.sinks ? std::exp(in["sinks"][h]) : 0;

    std::vector<Pair> pairs;
    long double total = sink;
    double largest = -kInf;
    for (int64_t j = 0; j < keys; ++j) {
      if (!visible_(h, i, j)) continue;
      const double x = scale * dot(query, key + (first_key + j) * head_size, head_size).value;
      const int64_t bucket = h * kBuckets + (i + 2 * j) % kBuckets;
      const double score = (capped_ ? kCap * std::tanh(x / kCap) : x) + (biased_ ? bias[bucket] : 0);
      pairs.push_back({first_key + j, bucket, score, capped_ ? scale / std::pow(std::cosh(x / kCap), 2) : scale});
      total += std::exp(score);
      largest = std::max(largest, score);
    }
    sums["lse"][row].add(std::log(total), 1);
    sums["max_scores"][row].add(largest, 1);
    if (total == 0) continue;

    Sum* out = sums["out"].data() + row * value_size;
    for (const Pair& pair : pairs) {
      const double p = std::exp(pair.score) / total;
      add_row(out, value + pair.key_row * value_size, value_size, p, p);
    }
    Sum& delta = sums["delta"][row];
    delta.add(-in["grad_lse"][row], in["grad_lse"][row]);
    for (int64_t e = 0; e < value_size; ++e) delta.add(grad_out[e] * out[e].value, grad_out[e] * out[e].size());
    if (sink > 0) sums["dsinks"][h].add(-sink / total * delta.value, sink / total * delta.size());

    Sum* dquery = sums["dquery"].data() + row * head_size;
    for (const Pair& pair : pairs) {
      const double p = std::exp(pair.score) / total;
      const Sum dp = dot(grad_out, value + pair.key_row * value_size, value_size);
      const double ds = p * (dp.value - delta.value);
      const double size = p * (dp.size() + delta.size());
      dbias[pair.bucket].add(ds, size);
      add_row(dvalue + pair.key_row * value_size, grad_out, value_size, p, p);
      add_row(dquery, key + pair.key_row * head_size, head_size, ds * pair.slope, size * scale);
      add_row(dkey + pair.key_row * head_size, query, head_size, ds * pair.slope, size * scale);
    }
  }
  return sums;
}

}  // namespace tilewright::test
