#include "core/error.h"
#include "expr/emit.h"
#include "gpu/rows/launch.h"
#include "gpu/rows/rows.h"

namespace tilewright::gpu {

void gated(Gpu& gpu, const GatedJob& job, const Context& context) {
  static_assert(int{tw::GatedArguments::kOperands} == GatedJob::kOperands);
  const RowLayout& layout = job.layout;
  const DType dtype = layout.operands[0].dtype;
  const bool has_up = job.form != GatedJob::Form::Unary;
  tw::GatedArguments a{set_of<GatedJob::kOperands>(has_up ? "gated" : "activation", layout), gate_words(job.function)};
  const int run = common_run(longest_run(dtype), layout.width, layout.operands);
  const int items = std::max(2, 8 / run);
  const int64_t blocks = spread(a.rows.shape, run * items);
  const RowKernel kernel{"rows/gated.h", "gated", "GatedArguments",
                         concat("using Element = ", expr::device_type_name(dtype),
                                ";\nusing Function = Gate;\nstatic constexpr int kRun = ", run, ", kItems = ", items,
                                ";\nstatic constexpr bool kHasUp = ", has_up, ", kProduct = ",
                                job.form == GatedJob::Form::Product, ", kBackward = ", job.backward, ";\n"),
                         gate_source(job.function, false)};
  kernel.launch(gpu, blocks, a, context);
}

}  // namespace tilewright::gpu
