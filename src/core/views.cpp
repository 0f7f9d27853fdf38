#include "core/views.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "core/scalar.h"

namespace tilewright {
namespace {

int64_t first_byte(const TensorView& tensor) { return std::bit_cast<int64_t>(tensor.data); }

int64_t last_byte(const TensorView& tensor) {
  int64_t elements = 1;
  for (int d = 0; d < tensor.rank; ++d) elements += (tensor.sizes[d] - 1) * tensor.strides[d];
  return first_byte(tensor) + elements * size_of(tensor.dtype) - 1;
}

/// For each step in bytes, from the largest, how often it may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

/// Whether the steps, which add up to `reach`, can make `target`. Ordinary views leave a few choices for each.
bool can_reach(Steps::const_iterator next, Steps::const_iterator end, int64_t reach, int64_t target, int& patience) {
  if (next == end) return target == 0;
  const auto [step, most] = *next++;
  reach -= step * most;
  for (int64_t n = ceil_div(std::max<int64_t>(0, target - reach), step); n <= std::min(most, target / step); ++n) {
    --patience;
    if (patience < 0 || can_reach(next, end, reach, target - n * step, patience)) return true;
  }
  return false;
}

}  // namespace

TensorView columns(TensorView tensor, int64_t first, int64_t count, int64_t step) {
  int64_t& stride = tensor.strides[tensor.rank - 1];
  if (tensor.data != nullptr) tensor.data = static_cast<char*>(tensor.data) + first * stride * size_of(tensor.dtype);
  tensor.sizes[tensor.rank - 1] = count;
  stride *= step;
  return tensor;
}

TensorView dense_like(TensorView tensor, bool by_rows) {
  const int sorted = std::max(0, by_rows ? tensor.rank - 1 : tensor.rank);
  std::array<int, kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  const auto is_broadcast = [&](int d) { return tensor.strides[d] == 0 && tensor.sizes[d] > 1; };
  if (!tensor.is_contiguous() && std::none_of(order.begin(), order.begin() + sorted, is_broadcast)) {
    const auto is_outside = [&](int a, int b) { return tensor.strides[a] > tensor.strides[b]; };
    for (auto* next = order.begin(); next != order.begin() + sorted; ++next) {
      std::rotate(std::upper_bound(order.begin(), next, *next, is_outside), next, next + 1);
    }
  }
  int64_t step = 1;
  for (int n = tensor.rank - 1; n >= 0; --n) {
    tensor.strides[order[n]] = step;
    step *= std::max<int64_t>(1, tensor.sizes[order[n]]);
  }
  return tensor;
}

bool coincide(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int d = 0; d < a.rank; ++d) {
    if (a.sizes[d] != b.sizes[d] || (a.sizes[d] > 1 && a.strides[d] != b.strides[d])) return false;
  }
  return true;
}

bool overlap(const TensorView& a, const TensorView& b) {
  if (!a || !b || last_byte(a) < first_byte(b) || last_byte(b) < first_byte(a)) return false;
  if (a.numel() == 0 || b.numel() == 0) return false;
  // A shared byte is some steps on from a's first, and some steps back from b's last.
  Steps steps;
  for (const TensorView* view : {&a, &b}) {
    steps[1] += size_of(view->dtype) - 1;
    for (int d = 0; d < view->rank; ++d) {
      if (view->strides[d] > 0) steps[view->strides[d] * size_of(view->dtype)] += view->sizes[d] - 1;
    }
  }
  const int64_t reach = last_byte(a) - first_byte(a) + last_byte(b) - first_byte(b);
  int patience = 1 << 20;
  return can_reach(steps.begin(), steps.end(), reach, last_byte(b) - first_byte(a), patience);
}

}  // namespace tilewright
