// The front end of rotary: it validates once, turns every layout into pairs of views, and picks a backend.
#include <utility>
#include <vector>

#include "core/views.h"
#include "cpu/rows/rows.h"
#include "gpu/dispatch.h"
#include "gpu/rows/rows.h"
#include "ops/row_checker.h"
#include "tilewright/rows.h"

namespace tilewright {
namespace {

using ops::Named;
using ops::RowChecker;

/// In all but the last `skipped` dimensions.
void check_broadcast(const RowChecker& check, Named table, Named rows, int skipped) {
  bool fits = table.view.rank <= rows.view.rank;
  for (int back = skipped + 1; fits && back <= table.view.rank; ++back) {
    const int64_t size = table.view.sizes[table.view.rank - back];
    fits = size == 1 || size == rows.view.sizes[rows.view.rank - back];
  }
  check.that(fits, table.name, " ", table.view, " does not broadcast to ", skipped > 0 ? "the rows of " : "", rows.name,
             " ", rows.view);
}

void check_tables(const RowChecker& check, const TensorView& cos, const TensorView& sin, DType dtype) {
  check.floats({"cos", cos});
  check.floats({"sin", sin});
  check.that(cos.dtype == dtype || cos.dtype == DType::Float32, "cos must have dtype ", dtype, " or float32, but has ",
             cos.dtype);
  check.dtype("sin", sin, cos.dtype);
}

void check_rows(const RowChecker& check, const Rotary& call, Named rows, Named out, int64_t pairs) {
  check.like(out.name, out.view, rows.view.shape(), rows.view.dtype);
  check_broadcast(check, {"cos", call.cos}, rows, 1);
  check.that(2 * pairs <= width_of(rows.view), "cos ", call.cos, " has angles for ", pairs, " pairs, but the rows of ",
             rows.name, " ", rows.view, " hold only ", width_of(rows.view) / 2);
}

std::pair<TensorView, TensorView> split(const TensorView& tensor, int64_t pairs, bool interleaved) {
  const int64_t step = interleaved ? 2 : 1;
  return {columns(tensor, 0, pairs, step), columns(tensor, interleaved ? 1 : pairs, pairs, step)};
}

RotaryJob job_of(const Rotary& call, const TensorView& input, const TensorView& out, int64_t pairs) {
  const auto [first, second] = split(input, pairs, call.interleaved);
  const auto [out_first, out_second] = split(out, pairs, call.interleaved);
  const auto tables = [&](const TensorView& table) {
    return call.full_tables ? split(table, pairs, call.interleaved) : std::pair(table, TensorView());
  };
  const auto [cos, second_cos] = tables(call.cos);
  auto [sin, second_sin] = tables(call.sin);
  if (call.inverse && call.full_tables) std::swap(sin, second_sin);
  const int64_t rest = coincide(input, out) ? 0 : width_of(input) - 2 * pairs;
  const auto rest_of = [&](const TensorView& rows) { return rest > 0 ? columns(rows, 2 * pairs, rest) : TensorView(); };
  const TensorView in_rest = rest_of(input);
  const TensorView out_rest = rest_of(out);
  return {
      RowLayout({&out_first, &out_second, &first, &second, &cos, &sin, &second_cos, &second_sin, &out_rest, &in_rest},
                RowLayout::Rows::LastDimension),
      rest, call.inverse};
}

void run(std::span<const RotaryJob> jobs, Device device, const Context& context) {
  if (jobs.empty()) return;
  gpu::dispatch("rotary", device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::rotary(*gpu, jobs, context);
    for (const RotaryJob& job : jobs) cpu::rotary(job, context);
  });
}

}  // namespace

void rotary(const Rotary& call, const Context& context) {
  const Named input{"x", call.input};
  const Named key{"key", call.key};
  const Named cos{"cos", call.cos};
  const Named sin{"sin", call.sin};
  const Named out{coincide(call.out, call.input) ? "x" : "out", call.out};
  const Named key_out{coincide(call.key_out, call.key) ? "key" : "key_out", call.key_out};
  const RowChecker check("rotary", input, 1);
  check_tables(check, call.cos, call.sin, call.input.dtype);
  check.that(call.cos.rank > 0, "cos must have at least one dimension");
  check.shape("sin", call.sin, call.cos.shape());
  check.that(!call.full_tables || width_of(call.cos) % 2 == 0, "full tables have an even width, but cos is ", call.cos);
  const int64_t pairs = width_of(call.cos) / (call.full_tables ? 2 : 1);
  check_rows(check, call, input, out, pairs);
  check.that(call.key || !call.key_out, "key_out needs a key");
  if (call.key) {
    check.floats(key);
    check.dtype("key", call.key, call.input.dtype);
    check_rows(check, call, key, key_out, pairs);
    check.outputs({key_out}, {key}, {input, out, cos, sin});
  }
  check.outputs({out}, {input}, {key, cos, sin});

  std::vector<RotaryJob> jobs;
  jobs.reserve(2);
  for (const auto& [from, to] : {std::pair(&call.input, &call.out), std::pair(&call.key, &call.key_out)}) {
    if (!*from || from->numel() == 0) continue;
    if (pairs > 0) {
      jobs.push_back(job_of(call, *from, *to, pairs));
    } else {
      gated({named_activation("identity"), *from}, *to, context);
    }
  }
  run(jobs, call.input.device, context);
}

void rotate_pairs(const PairRotation& call, const Context& context) {
  const Named first{"x1", call.first};
  const Named second{"x2", call.second};
  const Named out_first{"out1", call.out_first};
  const Named out_second{"out2", call.out_second};
  const Named cos{"cos", call.cos};
  const Named sin{"sin", call.sin};
  const RowChecker check("rotary", first, 0);
  for (const Named& other : {second, out_first, out_second}) check.alike(other);
  check_tables(check, call.cos, call.sin, call.first.dtype);
  check_broadcast(check, cos, first, 0);
  check_broadcast(check, sin, first, 0);
  check.outputs({out_first, out_second}, {first, second}, {cos, sin});
  if (call.first.numel() == 0) return;
  const RotaryJob job{RowLayout({&call.out_first, &call.out_second, &call.first, &call.second, &call.cos, &call.sin},
                                RowLayout::Rows::LastDimension),
                      0, call.inverse};
  run({&job, 1}, call.first.device, context);
}

}  // namespace tilewright
