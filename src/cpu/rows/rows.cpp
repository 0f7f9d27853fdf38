// Deals the rows engine's jobs out to threads.
#include "cpu/rows/rows.h"

#include <algorithm>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/scalar.h"
#include "cpu/dispatch.h"
#include "cpu/rows/row_kernels.h"

namespace tilewright::cpu {
namespace {

/// Less than this takes no longer than waking a thread.
constexpr int64_t kElementsPerThread = 1 << 15;
/// Tasks are long, since two threads that first touch one huge page both pay for it.
constexpr int64_t kElementsPerTask = 1 << 22;
constexpr int64_t kMostParts = 64;
constexpr int64_t kLeastRowsPerPart = 16;

DType dtype_of(const RowLayout& layout) { return layout.operands[0].dtype; }
const RowKernels& kernels_of(const RowLayout& layout) { return table_for<RowKernels>(dtype_of(layout)); }
int64_t pieces_of(const RowLayout& layout) { return layout.rows * ceil_div(layout.width, kPiece); }

template <class Work>
void share(int64_t count, int64_t elements, const Context& context, const Work& work) {
  const int64_t useful = std::min(count, elements / kElementsPerThread);
  if (useful <= 1) return work(Range{0, count});
  const int64_t threads = std::min<int64_t>(useful, thread_count(context));
  const int64_t tasks = std::min(count, threads * ceil_div(elements, threads * kElementsPerTask));
  const auto start_of = [&](int64_t task) { return task * (count / tasks) + std::min(task, count % tasks); };
  TaskQueue queue(tasks);
  queue.drain(context, static_cast<int>(threads), [&] {
    while (const std::optional<int64_t> task = queue.next()) work(Range{start_of(*task), start_of(*task + 1)});
  });
}

}  // namespace

void gated(const GatedJob& job, const Context& context) {
  const RowLayout& layout = job.layout;
  const RowKernels& kernels = kernels_of(layout);
  share(pieces_of(layout), 2 * layout.rows * layout.width, context, [&](Range pieces) { kernels.gated(job, pieces); });
}

void norm(const NormJob& job, const Context& context) {
  const RowLayout& layout = job.layout;
  const RowKernels& kernels = kernels_of(layout);
  const int64_t elements = layout.rows * layout.width;
  if (!job.backward) return share(layout.rows, elements, context, [&](Range rows) { kernels.norm(job, rows); });

  const int64_t rows_per_part = job.grad_weight ? std::max(kLeastRowsPerPart, ceil_div(layout.rows, kMostParts)) : 1;
  WeightSums weight{ceil_div(layout.rows, rows_per_part), rows_per_part, nullptr};
  Buffer sums;
  if (job.grad_weight) {
    sums = Buffer(weight.parts * round_up(layout.width, kRowPadding) * size_of(accumulator_of(dtype_of(layout))));
    weight.sums = sums.data();
  }
  share(weight.parts, 2 * elements, context, [&](Range parts) { kernels.norm_backward(job, weight, parts); });
  if (job.grad_weight) kernels.finish_weight_gradient(job, weight);
}

void rotary(const RotaryJob& job, const Context& context) {
  const RowLayout& layout = job.layout;
  const RowKernels& kernels = kernels_of(layout);
  share(pieces_of(layout), layout.rows * (2 * layout.width + job.rest), context,
        [&](Range pieces) { kernels.rotary(job, pieces); });
}

}  // namespace tilewright::cpu
