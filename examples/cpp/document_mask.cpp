// Causal attention within documents that share one sequence, checked against a plain loop.
#include <tilewright/tilewright.h>

#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

namespace tw = tilewright;

namespace {

constexpr int64_t kLength = 1024;
constexpr int64_t kHeadSize = 32;
constexpr int64_t kDocumentLength = 200;

using Rows = std::vector<float>;

tw::TensorView view(const Rows& rows) { return {rows.data(), tw::DType::Float32, {1, 1, kLength, kHeadSize}}; }

Rows random_rows(unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Rows rows(kLength * kHeadSize);
  for (float& x : rows) x = normal(generator);
  return rows;
}

std::vector<double> expected_row(const Rows& query, const Rows& key, const Rows& value, int64_t i) {
  std::vector<double> row(kHeadSize);
  double total = 0;
  for (int64_t j = i - i % kDocumentLength; j <= i; ++j) {
    double product = 0;
    for (int64_t e = 0; e < kHeadSize; ++e) product += query[i * kHeadSize + e] * key[j * kHeadSize + e];
    const double weight = std::exp(product / std::sqrt(kHeadSize));
    for (int64_t e = 0; e < kHeadSize; ++e) row[e] += weight * value[j * kHeadSize + e];
    total += weight;
  }
  for (double& x : row) x /= total;
  return row;
}

}  // namespace

int main() try {
  const Rows query = random_rows(1);
  const Rows key = random_rows(2);
  const Rows value = random_rows(3);
  Rows out(query.size());
  std::vector<int32_t> ids(kLength);
  for (int64_t i = 0; i < kLength; ++i) ids[i] = static_cast<int32_t>(i / kDocumentLength);

  const tw::TensorView document(ids.data(), tw::DType::Int32, {kLength});
  const tw::Function mask = tw::make_mask([&](tw::Expr /*b*/, tw::Expr /*h*/, tw::Expr i, tw::Expr j) {
    return i >= j && tw::load(document, {i}) == tw::load(document, {j});
  });

  const tw::AttentionInputs inputs{.query = view(query), .key = view(key), .value = view(value), .mask = mask};
  tw::attention(inputs, {.out = view(out)});
  std::cout << tw::explain_attention(inputs) << '\n';

  int64_t matching = 0;
  for (int64_t i = 0; i < kLength; ++i) {
    const std::vector<double> row = expected_row(query, key, value, i);
    for (int64_t e = 0; e < kHeadSize; ++e) matching += std::abs(out[i * kHeadSize + e] - row[e]) < 1e-5 ? 1 : 0;
  }
  std::cout << matching << " of " << out.size() << " outputs match a plain loop\n";
  return matching == std::ssize(out) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
