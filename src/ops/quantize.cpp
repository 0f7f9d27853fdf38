// The front ends of quantisation and its inverse.
#include "core/quantize.h"

#include <array>
#include <utility>

#include "core/memory.h"
#include "core/scalar.h"
#include "core/views.h"
#include "cpu/quant/quant.h"
#include "expr/gate.h"
#include "gpu/dispatch.h"
#include "gpu/quant/quant.h"
#include "ops/quantization.h"
#include "ops/temporary_memory.h"
#include "tilewright/moe.h"

namespace tilewright {
namespace {

using ops::Checker;

void check_floats(const Checker& check, std::string_view name, const TensorView& view) {
  check.that(view.dtype >= DType::Float16 && view.dtype <= DType::Float32, name,
             " must have dtype float16, bfloat16 or float32, but has ", view.dtype);
}

void check_size(const Checker& check, const TensorView& x) {
  check.that(x.sizes[0] * x.sizes[1] <= kMaxPairs && x.sizes[2] <= kMaxPairs, "shape ", x,
             " is too large; the limit on rows and on features is ", kMaxPairs);
}

void check_prologue(const Checker& check, const Quantize& call, const Weights& out) {
  const TensorView& x = call.input;
  check.that(!call.gate || !call.norm_eps, "a gate and a norm cannot both come first");
  check.that(out.quantization.block_rows == 1 || !(call.gate || call.norm_eps),
             "after a gate or a norm, a block must lie within one row");
  check.that(call.gate || !call.up, "up needs a gate");
  check.that(call.norm_eps || !call.norm_weight, "norm_weight needs norm_eps");
  if (call.gate) expr::check_gate("quantize", call.gate);
  check.that(!call.gate || call.up || !expr::reads_up(call.gate), "the gate has two inputs, but up is missing");
  if (call.up) check.like("up", call.up, x.shape(), x.dtype);
  if (call.norm_weight) check.like("norm_weight", call.norm_weight, std::array{x.sizes[2]}, x.dtype);
}

void check_seed(const Checker& check, const Quantize& call, const Quantization& format) {
  check.that(!call.stochastic || !format.offsets, "stochastic rounding does not go with offsets");
  check.that(static_cast<bool>(call.seed) == (call.stochastic || call.rounding == ScaleRounding::Stochastic),
             "a seed and stochastic rounding go together");
  if (call.seed) check.like("seed", call.seed, std::array{int64_t{1}}, DType::Int64);
}

void check_call(const Quantize& call, const Weights& out) {
  const TensorView& x = call.input;
  const Quantization& q = out.quantization;
  const Checker check("quantize", "x", x.device);
  check.tensor("x", x, 3);
  check_floats(check, "x", x);
  check_size(check, x);
  check.that(!out.is_packed() || x.sizes[2] % 2 == 0, "4-bit codes need an even number of features, but x has shape ",
             x);
  ops::check_codes(check, "the result", out);
  check.shape("the result", out.values, std::array{x.sizes[0], x.sizes[1], x.sizes[2] / (out.is_packed() ? 2 : 1)});
  check.that(q.scales && !q.row_scales, "the result must have scales, and no row scales");
  check.that(!q.offsets || (q.block_rows == 1 && !call.scales_given && !call.by_reciprocal && !call.cap),
             "offsets go only with blocks within one row, and with no cap, reciprocal or given scales");
  check.that(q.offsets || q.packing != Packing::UInt4, "unsigned codes need offsets");
  check.that(!call.by_reciprocal || q.scales.dtype == DType::Float32, "the reciprocal needs scales of float32");
  check.that(call.least_scale >= 0x1p-126, "least_scale must be at least 2^-126");
  for (const TensorView* part : {&out.values, &q.scales, &q.offsets}) {
    if (!*part || (call.scales_given && part == &q.scales)) continue;
    check.writable("the result", *part, false);
    check.that(!overlap(*part, x) && !overlap(*part, call.up), "the result overlaps x");
  }
  check_prologue(check, call, out);
  check_seed(check, call, q);
  if (call.cap) {
    check.tensor("cap", call.cap, call.cap.rank);
    check.that(call.cap.numel() == 1 && call.cap.dtype == DType::Float32, "cap must be one float32, but has shape ",
               call.cap, " and dtype ", call.cap.dtype);
  }
  if (call.gain) check.like("gain", call.gain, std::array{x.sizes[0]}, DType::Float32);
}

/// Runs jobs on one device, and lends them memory.
class Runner {
 public:
  Runner(Device device, gpu::Gpu* gpu, const Context& context)
      : device_(device), context_(context), gpu_(gpu), memory_(gpu, context) {}

  void run(const QuantizeJob& job) const {
    if (gpu_ != nullptr) return gpu::quantize(*gpu_, job, context_);
    cpu::quantize(job, context_);
  }

  /// The largest magnitude of each group along the last dimension.
  TensorView measure(const TensorView& x, int64_t group) {
    const TensorView result = memory_.allocate(
        TensorView(nullptr, DType::Float32, {x.sizes[0], x.sizes[1], ceil_div(x.sizes[2], group)}, device_));
    run({{.input = x, .least_scale = 0}, {.quantization = {.scales = result}}, {-1, 1}, group, {}});
    return result;
  }

 private:
  Device device_;
  const Context& context_;
  gpu::Gpu* gpu_;
  ops::TemporaryMemory memory_;
};

TensorView transposed(TensorView view) {
  std::swap(view.sizes[1], view.sizes[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

}  // namespace

void quantize(const Quantize& call, const Weights& out, const Context& context) {
  check_call(call, out);
  const TensorView& x = call.input;
  const Quantization& q = out.quantization;
  require(x.sizes[2] > 0 || q.scales.numel() == 0, "quantize: x has shape ", x, ", so there is nothing to scale");
  if (x.numel() == 0) return;
  gpu::dispatch("quantize", x.device, [&](gpu::Gpu* gpu) {
    QuantizeJob job{call, out, range_of(out.values.dtype, q.packing), std::min(out.group(), x.sizes[2]), {}};
    Runner runner(x.device, gpu, context);
    if (q.block_rows > 1 && !call.scales_given) {
      const TensorView of_rows = job.group == 1 ? x : runner.measure(x, job.group);
      job.magnitudes = transposed(runner.measure(transposed(of_rows), std::min(q.block_rows, x.sizes[1])));
    }
    runner.run(job);
  });
}

void dequantize(const Weights& codes, const TensorView& out, const Context& context) {
  const Checker check("dequantize", "codes", codes.values.device);
  ops::check_codes(check, "codes", codes);
  check.shape("out", out, std::array{codes.experts(), codes.columns(), codes.depth()});
  check_floats(check, "out", out);
  check_size(check, out);
  check.writable("out", out, true);
  if (out.numel() == 0) return;
  gpu::dispatch("dequantize", out.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::dequantize(*gpu, codes, out, context);
    cpu::dequantize(codes, out, context);
  });
}

}  // namespace tilewright
