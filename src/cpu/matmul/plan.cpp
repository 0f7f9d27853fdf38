#include "cpu/matmul/plan.h"

#include <algorithm>
#include <numeric>

#include "core/scalar.h"

namespace tilewright::cpu {
namespace {

/// More rows spread the cost of packing weights, but their sums and their packed copy must stay in the caches.
constexpr int64_t kMostRows = 256, kFewestRows = 96, kMostPackedElements = int64_t{1} << 20;
constexpr int kRowUnit = 32;
constexpr int kPackedColumns = 256, kStreamedColumns = 4096;
/// Reading or packing a weight takes about as long as multiplying it by this many rows.
constexpr int kReadCost = 4;

/// Weights across the depth stream best in whole rows, so they are cut only as far as equal shares for threads need.
int64_t swept_width(int64_t columns, int64_t blocks, int64_t threads) {
  const int64_t for_threads =
      std::min(threads / std::gcd(blocks, threads), ceil_div(4 * threads, std::max<int64_t>(blocks, 1)));
  const int64_t pieces = round_up(ceil_div(std::max<int64_t>(columns, 1), kStreamedColumns), for_threads);
  return round_up(ceil_div(columns, pieces), kColumnUnit);
}

}  // namespace

ProductPlan::ProductPlan(const matmul::Product& product, const Groups& groups, int few_rows, int available_threads) {
  const Weights& weights = product.weights;
  const int halves = product.pairs_columns() && product.halves == GateLayout::Concatenated ? 2 : 1;
  const auto columns = static_cast<int>(weights.columns() / halves);
  const int64_t row_limit =
      std::clamp(kMostPackedElements / std::max<int64_t>(weights.depth(), 1), kFewestRows, kMostRows) / kRowUnit *
      kRowUnit;

  std::vector<ProductTask> blocks;
  int64_t work = 0;
  for (int expert = 0; expert < weights.experts(); ++expert) {
    const int count = groups.count(expert);
    if (count == 0) continue;
    const auto height = static_cast<int>(round_up(ceil_div(count, ceil_div(count, row_limit)), kRowUnit));
    for (int row = 0; row < count; row += height) {
      blocks.push_back(
          {expert, groups.begin(expert) + row, std::min(height, count - row), 0, columns, count <= few_rows});
      work += int64_t{blocks.back().rows + kReadCost} * columns;
    }
  }
  threads = threads_for(static_cast<double>(work) * static_cast<double>(halves * weights.depth()), available_threads);

  const int64_t swept = swept_width(columns, std::ssize(blocks), threads);
  for (ProductTask task : blocks) {
    const int64_t widest = task.streams ? kStreamedColumns : (task.rows <= kMostRows / 2 ? 2 : 1) * kPackedColumns;
    for (; task.column < columns; task.column += task.columns) {
      // Tasks narrow towards the end, so that all threads finish together.
      const int64_t share = threads == 1 ? widest : work / ((task.streams ? 1 : 2) * threads) / (task.rows + kReadCost);
      const int64_t width = task.streams && !weights.along_depth()
                                ? swept
                                : std::clamp<int64_t>(share / kColumnUnit * kColumnUnit, kColumnUnit, widest);
      task.columns = static_cast<int>(std::min<int64_t>(width, columns - task.column));
      tasks.push_back(task);
      work -= int64_t{task.rows + kReadCost} * task.columns;
      most_rows = std::max(most_rows, task.rows);
      most_sums = std::max(most_sums, task.rows * halves * static_cast<int>(round_up(task.columns, kColumnUnit)));
    }
  }
}

}  // namespace tilewright::cpu
