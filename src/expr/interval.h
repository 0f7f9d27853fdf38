// Interval arithmetic whose ends are themselves expressions, so that every backend can evaluate them.
#pragma once

#include <functional>
#include <vector>

#include "expr/graph.h"

namespace tilewright::expr {

/// Bools order false before true. A float interval with a NaN end says nothing; any other holds no NaN.
struct Interval {
  Expr low;
  Expr high;
  bool is_point = false;  ///< Both ends are the value itself, even if that is NaN.

  static Interval point(Expr x) { return {x, x, true}; }
  static Interval everything(Type type);
};

/// Gives the interval of a leaf, or of a Load from the interval of its offset.
using IntervalSource = std::function<Interval(const Node&, const Interval& offset)>;

/// For each node of a lowered program, an interval that holds every value it can take, overflow included.
/// `source` is asked for Input, RowTerm, ColumnTerm and Load nodes.
std::vector<Interval> bound(Graph& graph, const Program& program, const IntervalSource& source);

}  // namespace tilewright::expr
