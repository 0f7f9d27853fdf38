#include "ops/row_checker.h"

#include "core/views.h"

namespace tilewright::ops {

RowChecker::RowChecker(std::string_view operation, Named leader, int least_rank)
    : Checker(operation, leader.name, leader.view.device), leader_(leader.view) {
  floats(leader);
  that(leader_.rank >= least_rank, leader.name, " must have at least one dimension");
}

void RowChecker::floats(Named tensor) const {
  const auto& [name, view] = tensor;
  Checker::tensor(name, view, view.rank);
  that(is_floating(view.dtype) && !is_float8(view.dtype), name,
       " must have dtype float16, bfloat16, float32 or float64, but has ", view.dtype);
}

void RowChecker::outputs(std::initializer_list<Named> written, std::initializer_list<Named> in_place,
                         std::initializer_list<Named> apart) const {
  for (const Named& out : written) {
    if (!out.view) continue;
    writable(out.name, out.view, false);
    for (const auto& [name, input] : in_place) {
      that(coincide(out.view, input) || !overlap(out.view, input), out.name, " partly overlaps ", name);
    }
    for (const auto& [name, input] : apart) that(!overlap(out.view, input), out.name, " overlaps ", name);
    for (const Named* other = written.begin(); other != &out; ++other) {
      that(!overlap(out.view, other->view), out.name, " overlaps ", other->name);
    }
  }
}

}  // namespace tilewright::ops
