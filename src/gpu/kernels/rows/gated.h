// Activations and their gradients. A thread loads all that it needs before it computes, to keep memory busy.
#pragma once

#include "rows/access.h"

namespace tw {

template <class C>
TW_DEVICE void gated(const GatedArguments& a) {
  using A = GatedArguments;
  using T = typename C::Element;
  using Values = Packed<T, C::kRun>;
  const RowShape& shape = a.rows.shape;
  const TilePlace<C::kRun, C::kItems> place(shape, block_index());
  if (place.row >= shape.rows) return;
  const RowStarts<A::kOperands> row(a.rows, place.row);
  const auto at = [&](int operand, int item) -> Run<T, C::kRun>& {
    return row.template at<T, C::kRun>(operand, place.column(item));
  };

  Values gates[C::kItems], ups[C::kItems], upstreams[C::kItems];
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    if (place.column(item) >= shape.width) break;
    gates[item].load(at(A::kInput, item));
    if constexpr (C::kHasUp) ups[item].load(at(A::kUp, item));
    if constexpr (C::kBackward) upstreams[item].load(at(A::kGradOut, item));
  }
  TW_UNROLL
  for (int item = 0; item < C::kItems; ++item) {
    if (place.column(item) >= shape.width) break;
    const Values& g = gates[item];
    const Values& u = ups[item];
    if constexpr (C::kBackward) {
      float by_gate[C::kRun], by_up[C::kRun];
      TW_UNROLL
      for (int n = 0; n < C::kRun; ++n) {
        const GateSlopes slopes = gate_slopes<typename C::Function>(a.words, g[n], u[n]);
        const float upstream = upstreams[item][n];
        by_gate[n] = (C::kProduct ? upstream * u[n] : upstream) * slopes.by_gate;
        by_up[n] = upstream * (C::kProduct ? slopes.value : slopes.by_up);
      }
      Values::of([&](int n) { return by_gate[n]; }).store(at(A::kOut, item));
      if constexpr (C::kHasUp) Values::of([&](int n) { return by_up[n]; }).store(at(A::kGradUp, item));
    } else {
      const Values value = Values::of([&](int n) { return gate_value<typename C::Function>(a.words, g[n], u[n]); });
      (C::kProduct ? Values::of([&](int n) { return value[n] * u[n]; }) : value).store(at(A::kOut, item));
    }
  }
}

}  // namespace tw
