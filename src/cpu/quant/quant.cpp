// Deals rows out to threads. A gate or a norm runs on a few rows at a time, which are quantised from the cache.
#include "cpu/quant/quant.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/scalar.h"
#include "cpu/dispatch.h"
#include "tilewright/rows.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kElementsPerThread = 1 << 15;
/// Tasks are long, since two threads that first touch one huge page both pay for it.
constexpr int64_t kElementsPerTask = 1 << 22;
constexpr int64_t kCachedElements = 1 << 15;

const QuantKernels& kernels() { return table_for<QuantKernels>(DType::Float32); }

template <class Work>
void share_rows(const TensorView& matrices, const Context& context, const Work& work) {
  const int64_t rows = matrices.sizes[0] * matrices.sizes[1];
  const int64_t useful = std::min(rows, matrices.numel() / kElementsPerThread);
  if (useful <= 1) return work(0, rows);
  const int64_t threads = std::min<int64_t>(useful, thread_count(context));
  const int64_t tasks = std::min(rows, threads * ceil_div(matrices.numel(), threads * kElementsPerTask));
  TaskQueue queue(tasks);
  queue.drain(context, static_cast<int>(threads), [&] {
    while (const auto task = queue.next()) work(*task * rows / tasks, (*task + 1) * rows / tasks);
  });
}

TensorView some_rows(const TensorView& matrices, int64_t first, int64_t count) {
  if (!matrices) return {};
  return {matrices.address(first / matrices.sizes[1], first % matrices.sizes[1]), matrices.dtype,
          std::array{count, matrices.sizes[2]}, std::span(matrices.strides).subspan(1, 2)};
}

void quantize_results(const QuantizeJob& job, int64_t first, int64_t end) {
  const Quantize& call = job.call;
  const int64_t height = call.input.sizes[1];
  const int64_t width = call.input.sizes[2];
  const int64_t most = std::min(end - first, ceil_div(kCachedElements, width));
  const int64_t step = width * size_of(call.input.dtype);
  const Buffer buffer(most * step);
  SpawningThreadPool this_thread(1);
  for (int64_t count = 0; first < end; first += count) {
    count = std::min({most, end - first, height - first % height});
    const TensorView results(buffer.data(), call.input.dtype, {count, width});
    const TensorView input = some_rows(call.input, first, count);
    if (call.norm_eps) {
      rms_norm({.input = input, .weight = call.norm_weight, .eps = *call.norm_eps}, {.out = results}, {&this_thread});
    } else {
      gated({call.gate, input, some_rows(call.up, first, count)}, results, {&this_thread});
    }
    kernels().quantize(job, first, first + count, buffer.data(), step);
  }
}

}  // namespace

void quantize(const QuantizeJob& job, const Context& context) {
  share_rows(job.call.input, context, [&](int64_t first, int64_t end) {
    if (job.call.gate || job.call.norm_eps) return quantize_results(job, first, end);
    kernels().quantize(job, first, end, nullptr, 0);
  });
}

void dequantize(const Weights& codes, const TensorView& out, const Context& context) {
  share_rows(out, context, [&](int64_t first, int64_t end) { kernels().dequantize(codes, out, first, end); });
}

}  // namespace tilewright::cpu
