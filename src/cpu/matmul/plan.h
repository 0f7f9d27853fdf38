#pragma once

#include <vector>

#include "cpu/matmul/jobs.h"

namespace tilewright::cpu {

/// A product's tasks. Which kernel a row meets follows from the routing alone.
struct ProductPlan {
  /// Experts with up to `few_rows` rows stream their weights.
  ProductPlan(const matmul::Product& product, const Groups& groups, int few_rows, int available_threads);

  std::vector<ProductTask> tasks;
  int threads = 1;
  int most_rows = 0;
  int most_sums = 0;
};

/// For work of this many multiply-adds. Waking threads costs more than tiny work does.
inline int threads_for(double work, int available) { return work < 0x1p18 ? 1 : available; }

}  // namespace tilewright::cpu
