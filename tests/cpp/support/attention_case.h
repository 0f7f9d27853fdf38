// A random attention problem, its results from the library, and what a plain fp64 loop expects.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/random.h"
#include "support/tensor.h"
#include "tilewright/attention.h"

namespace tilewright::test {

struct AttentionShape {
  int64_t batch;
  int64_t key_batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  int64_t head_size;
  int64_t value_size;
};

/// A sum, and the squares of its terms, with which its rounding error grows.
struct Sum {
  long double value = 0;  ///< Wider than fp64, in which a long sum would err more than the library's.
  double squares = 0;
  int64_t terms = 0;

  void add(double term, double size) {
    value += term;
    ++terms;
    squares += size * size;
  }
  [[nodiscard]] double size() const { return std::abs(value) + std::sqrt(squares); }
};

class AttentionCase {
 public:
  /// Keyed by name: out, lse, max_scores, and "d" before the name of an input for its gradient.
  template <class T>
  using Results = std::map<std::string, T>;

  /// Draws values, layouts, a mask, a score change and options.
  AttentionCase(const AttentionShape& shape, DType dtype, Random& random);

  /// Forward and backward, into fresh tensors of random layouts.
  [[nodiscard]] Results<Tensor> run(Random& random, const Context& context = {}) const;
  [[nodiscard]] Results<std::vector<Sum>> expected() const;

  AttentionInputs inputs;
  std::string description;

 private:
  void choose_mask(Random& random);
  void choose_score(Random& random);

  AttentionShape shape_;
  Results<Tensor> given_;
  std::function<bool(int64_t h, int64_t i, int64_t j)> visible_;
  bool capped_ = false;
  bool biased_ = false;
};

}  // namespace tilewright::test
