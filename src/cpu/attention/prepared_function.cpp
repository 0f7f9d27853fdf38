#include "cpu/attention/prepared_function.h"

#include <algorithm>
#include <limits>

#include "core/scalar.h"
#include "expr/tile_bounds.h"

namespace tilewright::cpu {
namespace {

using expr::Heads;
using expr::IntRange;
using expr::Purpose;

template <class T>
void widen_range(const TensorView& tensor, const T* data, int dim, IntRange& range) {
  const bool last = dim + 1 >= tensor.rank;
  const int64_t stride = tensor.strides[dim];
  const int64_t count = stride == 0 ? 1 : tensor.sizes[dim];
  if (!last) {
    for (int64_t n = 0; n < count; ++n) widen_range(tensor, data + n * stride, dim + 1, range);
    return;
  }
  auto [low, high] = range;
  for (int64_t n = 0; n < count; ++n) {
    low = std::min<int64_t>(low, data[n * stride]);
    high = std::max<int64_t>(high, data[n * stride]);
  }
  range = {low, high};
}

IntRange scan(const TensorView& tensor) {
  if (tensor.numel() == 0) return {};
  IntRange range{std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()};
  visit_integral(tensor.dtype, [&]<class T>(T) { widen_range(tensor, static_cast<const T*>(tensor.data), 0, range); });
  return range;
}

const CompiledFunction& compile(const Function& function, expr::Role role, Purpose purpose, Heads heads, bool wide,
                                std::span<const int> wanted_captures) {
  std::vector<int> key = {static_cast<int>(role), static_cast<int>(purpose), static_cast<int>(heads),
                          static_cast<int>(wide)};
  key.append_range(wanted_captures);
  return function.definition->derived<CompiledFunction>(std::move(key), [&] {
    const expr::Program lowered = lower(function.definition->program(), purpose, heads, wanted_captures);
    const expr::Hoisted hoisted = hoist(wide ? lowered : remove_32_bit_narrowing(lowered), heads);
    return CompiledFunction{Routine(hoisted.rows), Routine(hoisted.columns), Routine(hoisted.pairs),
                            role == expr::Role::Mask ? Routine(bound_tile(hoisted)) : Routine()};
  });
}

}  // namespace

PreparedFunction prepare(const Function& function, expr::Role role, Heads heads, expr::Domain domain, double pairs) {
  domain.elements = [pairs](const TensorView& tensor) {
    return static_cast<double>(tensor.numel()) <= pairs + 1024 ? scan(tensor) : expr::range_of(tensor.dtype);
  };
  const auto [fits_int32, narrow_but_for_loads, may_fault] =
      ranges_of(function, heads).run(function.parameters, domain);
  const bool wide =
      !fits_int32 || domain.precision == expr::Precision::Double || !function.definition->double_nodes().empty();
  return {&function, role,
          heads,     wide,
          may_fault, &compile(function, role, may_fault ? Purpose::CheckedValue : Purpose::Value, heads, wide, {})};
}

PreparedFunction PreparedFunction::for_purpose(Purpose purpose, std::span<const int> wanted_captures) const {
  const bool large_gradient = std::any_of(wanted_captures.begin(), wanted_captures.end(), [&](int capture) {
    return function->parameters.captures[capture].numel() > std::numeric_limits<int32_t>::max();
  });
  return {function, role,
          heads,    wide || large_gradient,
          false,    &compile(*function, role, purpose, heads, wide, wanted_captures)};
}

bool prefers_one_head(const Function& function, expr::Role role) {
  if (!function) return false;
  const expr::Program& program = function.definition->program();
  if (!program.reads(expr::Input::Head)) return false;
  if (role == expr::Role::Mask) return true;
  const std::vector<expr::Variation> one = variations(program, Heads::One);
  const std::vector<expr::Variation> mixed = variations(program, Heads::Mixed);
  for (size_t n = 0; n < one.size(); ++n) {
    if (one[n] == expr::kByColumn && mixed[n] == expr::kByPair) return true;
  }
  return false;
}

}  // namespace tilewright::cpu
