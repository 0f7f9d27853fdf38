// The front ends of routing and sorting.
#include "cpu/matmul/route.h"

#include <array>

#include "core/scalar.h"
#include "cpu/matmul/groups.h"
#include "gpu/dispatch.h"
#include "gpu/matmul/call.h"
#include "gpu/matmul/route.h"
#include "ops/checker.h"

namespace tilewright {
namespace {

using ops::Checker;

void check_router(const Checker& check, const Router& in) {
  check.tensor("logits", in.logits, 2);
  check.that(in.logits.dtype >= DType::Float16, "logits must have a float dtype, but has ", in.logits.dtype);
  const int64_t experts = in.logits.sizes[1];
  check.that(experts <= kMaxExperts && in.logits.sizes[0] <= kMaxPairs, "logits has shape ", in.logits,
             "; the limits are ", kMaxPairs, " tokens and ", kMaxExperts, " experts");
  check.that(in.groups >= 1 && experts % in.groups == 0, "groups is ", in.groups, ", which does not divide ", experts,
             " experts");
  check.that(in.top_groups >= 1 && in.top_groups <= in.groups, "top_groups must be 1 to ", in.groups, ", not ",
             in.top_groups);
  if (!in.bias) return;
  check.shape("bias", in.bias, std::array{experts});
  check.that(in.bias.dtype >= DType::Float16, "bias must have a float dtype, but has ", in.bias.dtype);
}

}  // namespace

void route(const Router& router, const TensorView& ids, const TensorView& weights, const Context& context) {
  const Checker check("route", "logits", router.logits.device);
  check_router(check, router);
  check.indices("ids", ids, 2);
  const int64_t candidates = router.logits.sizes[1] / router.groups * router.top_groups;
  check.that(ids.sizes[1] >= 1 && ids.sizes[1] <= candidates, "top_k must be 1 to ", candidates, ", not ",
             ids.sizes[1]);
  check.shape("ids", ids, std::array{router.logits.sizes[0], ids.sizes[1]});
  check.like("weights", weights, ids.shape(), accumulator_of(router.logits.dtype));
  check.that(ids.is_contiguous() && weights.is_contiguous(), "ids and weights must be contiguous");
  gpu::dispatch("route", ids.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::route(*gpu, router, ids, weights, context);
    cpu::route(router, ids, weights, context);
  });
}

void sort_by_expert(const TensorView& expert_ids, const TensorView& ends, const TensorView& order,
                    const Context& context) {
  constexpr std::string_view kOperation = "sort_by_expert";
  const Checker check(kOperation, "expert_ids", expert_ids.device);
  check.indices("expert_ids", expert_ids, expert_ids.rank == 1 ? 1 : 2);
  const int64_t pairs = expert_ids.numel();
  check.that(pairs <= kMaxPairs, "expert_ids has ", pairs, " entries; the limit is ", kMaxPairs);
  check.like("ends", ends, std::array{ends.sizes[0]}, DType::Int32);
  check.that(ends.sizes[0] >= 1 && ends.sizes[0] <= kMaxExperts, "there must be 1 to ", kMaxExperts, " experts, not ",
             ends.sizes[0]);
  check.like("order", order, std::array{pairs}, DType::Int32);
  check.that(ends.is_contiguous() && order.is_contiguous(), "ends and order must be contiguous");
  const matmul::Problem problem{kOperation, {.expert_ids = expert_ids}, pairs, pairs, ends.sizes[0], DType::Float32,
                                ends.device};
  auto* const ends_data = static_cast<int32_t*>(ends.data);
  auto* const order_data = static_cast<int32_t*>(order.data);
  gpu::dispatch(kOperation, ends.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::MatmulCall(*gpu, problem, context).sort_into(ends_data, order_data);
    cpu::sort_by_expert(problem, ends_data, order_data);
  });
}

}  // namespace tilewright
