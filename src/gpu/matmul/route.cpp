#include "gpu/matmul/route.h"

#include "core/error.h"
#include "core/scalar.h"
#include "gpu/matmul/call.h"

namespace tilewright::gpu {

void route(Gpu& gpu, const Router& router, const TensorView& ids, const TensorView& weights, const Context& context) {
  require(router.logits.dtype != DType::Float64, "route: logits has dtype float64, which only the CPU supports");
  require(router.bias.dtype != DType::Float64, "route: bias has dtype float64, which only the CPU supports");
  const auto narrow = [](int64_t count) { return static_cast<int32_t>(count); };
  const int32_t experts = narrow(router.logits.sizes[1]);
  const int waves = experts <= 1024 ? 4 : 1;
  const tw::RouteArguments a{.logits = list_of(router.logits),
                             .bias = list_of(router.bias),
                             .ids = list_of(ids),
                             .weights = static_cast<float*>(weights.data),
                             .scale = static_cast<float>(router.scale),
                             .tokens = narrow(ids.sizes[0]),
                             .experts = experts,
                             .top_k = narrow(ids.sizes[1]),
                             .groups = narrow(router.groups),
                             .top_groups = narrow(router.top_groups),
                             .sigmoid = router.scoring == Scoring::Sigmoid ? 1 : 0,
                             .renormalize = router.renormalize ? 1 : 0,
                             .waves = waves};
  launch_kernel(gpu, {"matmul/route.h", "route", "RouteArguments"}, "struct C;\n",
                {ceil_div(a.tokens, waves), waves * gpu.properties().wave_size,
                 narrow(waves * (experts + a.groups) * int64_t{sizeof(uint32_t)}), &a, sizeof(a)},
                context);
}

}  // namespace tilewright::gpu
