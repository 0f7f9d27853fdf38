#include <bit>

#include "core/error.h"
#include "core/scalar.h"
#include "expr/emit.h"
#include "gpu/rows/launch.h"
#include "gpu/rows/rows.h"

namespace tilewright::gpu {
namespace {

constexpr int kMostLanes = 512;
constexpr int64_t kWidest = int64_t{1} << 30;
/// The backward pass runs this many threads on each processor, which leaves them 64 registers on NVIDIA.
constexpr int kResidentThreads = 1024;

/// How threads share a row. It does not depend on the number of rows, so neither do a row's bits.
struct Sharing {
  int run;
  int items;
  int lanes;
  bool tiled;

  [[nodiscard]] int threads() const { return std::max(lanes, tw::kRowThreads); }
  [[nodiscard]] int rows_per_block() const { return threads() / lanes; }
};

Sharing sharing_of(const NormJob& job, const RowLayout::Operand& weight) {
  const RowLayout& layout = job.layout;
  int run = common_run(longest_run(layout.operands[0].dtype), layout.width, {&weight, 1});
  for (const int operand : {NormJob::kOut, NormJob::kInput, NormJob::kResidual, NormJob::kSum, NormJob::kGradOut}) {
    run = common_run(run, layout.width, {&layout.operands[operand], 1});
  }
  const int64_t runs = layout.width / run;
  const int usual = std::max(job.backward ? 2 : 4, 8 / run);
  const auto lanes = static_cast<int>(std::min<uint64_t>(kMostLanes, std::bit_ceil<uint64_t>(ceil_div(runs, usual))));
  const int64_t items = ceil_div(runs, lanes);
  const int most = 2 * usual;
  return {run, items > most ? usual : static_cast<int>(items), lanes, items > most};
}

std::string members_of(const NormJob& job, const Sharing& sharing) {
  const auto& operands = job.layout.operands;
  return concat("using Element = ", expr::device_type_name(operands[0].dtype),
                ";\nusing Weight = ", expr::device_type_name(job.weight.dtype),
                ";\nstatic constexpr int kRun = ", sharing.run, ", kItems = ", sharing.items,
                ", kLanes = ", sharing.lanes, ";\nstatic constexpr bool kTiled = ", sharing.tiled,
                ", kHasWeight = ", static_cast<bool>(job.weight),
                ", kHasResidual = ", operands[NormJob::kResidual].data != nullptr,
                ", kKeepsInverse = ", operands[NormJob::kInverseRms].data != nullptr,
                ", kSumsWeight = ", static_cast<bool>(job.grad_weight), ";\n");
}

/// What `sum_across` needs for this many values of each wave.
int shared_bytes(const Gpu& gpu, int threads, int values) {
  return 2 * threads / gpu.properties().wave_size * values * static_cast<int>(sizeof(float));
}

}  // namespace

void norm(Gpu& gpu, const NormJob& job, const Context& context) {
  static_assert(int{tw::NormArguments::kOperands} == NormJob::kOperands);
  const RowLayout& layout = job.layout;
  require(layout.width <= kWidest, "rms_norm: rows of ", layout.width, " elements are too long for a GPU");
  const RowLayout::Operand weight{static_cast<char*>(job.weight.data), job.weight.dtype,
                                  job.weight.strides[0] * size_of(job.weight.dtype)};
  tw::NormArguments a{set_of<NormJob::kOperands>("rms_norm", layout), operand_of(weight), static_cast<float>(job.eps),
                      job.unit_offset || !job.weight ? 1.F : 0.F};
  const Sharing sharing = sharing_of(job, weight);
  RowKernel kernel{.header = job.backward ? "rows/norm_backward.h" : "rows/norm.h",
                   .function = job.backward ? "rms_norm_backward" : "rms_norm",
                   .argument_type = "NormArguments",
                   .members = members_of(job, sharing),
                   .threads = sharing.threads(),
                   .shared_bytes = shared_bytes(gpu, sharing.threads(), 2)};
  int64_t blocks = ceil_div(layout.rows, sharing.rows_per_block());
  if (job.grad_weight) {
    const bool light = sharing.items <= 2 && !sharing.tiled;
    kernel.resident_blocks = std::max(1, kResidentThreads / (light ? 1 : 2) / kernel.threads);
    // Every block takes equally many rows.
    blocks = ceil_div(blocks, ceil_div(blocks, int64_t{gpu.properties().processors} * kernel.resident_blocks));
  }
  a.parts = static_cast<uint32_t>(blocks * sharing.rows_per_block());
  if (!job.grad_weight) return kernel.launch(gpu, blocks, a, context);

  Scratch scratch(gpu, context);
  a.part_sums = scratch.allocate<float>(std::min<int64_t>(a.parts, layout.rows) * layout.width);
  a.grad_weight = job.grad_weight.data;
  kernel.launch(gpu, blocks, a, context);
  const RowKernel finish{.header = kernel.header,
                         .function = "finish_weight_gradient",
                         .argument_type = kernel.argument_type,
                         .members = concat("using Weight = ", expr::device_type_name(job.weight.dtype), ";\n"),
                         .threads = kMostLanes,
                         .shared_bytes = shared_bytes(gpu, kMostLanes, tw::kFinishedColumns)};
  finish.launch(gpu, ceil_div(layout.width, tw::kFinishedColumns), a, context);
}

}  // namespace tilewright::gpu
