#include "core/error.h"
#include "expr/emit.h"
#include "gpu/rows/launch.h"
#include "gpu/rows/rows.h"

namespace tilewright::gpu {
namespace {

using Job = RotaryJob;

/// In pairs, up to `run`. It is 0 if interleaved pairs are too misaligned to move together.
int run_of(const Job& job, int run, bool interleaved) {
  const RowLayout& layout = job.layout;
  const std::span operands(layout.operands);
  run = common_run(run, layout.width, operands.subspan(Job::kCos, Job::kOutRest - Job::kCos));
  if (!interleaved) return common_run(run, layout.width, operands.first(Job::kCos));
  if (!job.is_interleaved()) return 0;
  std::array rows = {operands[Job::kFirst], operands[Job::kOutFirst]};
  for (RowLayout::Operand& row : rows) row.element_step /= 2;
  return common_run(2 * run, 2 * layout.width, rows) / 2;
}

int run_of(std::span<const Job> jobs, bool interleaved) {
  int run = longest_run(jobs[0].layout.operands[0].dtype) / (interleaved ? 2 : 1);
  for (const Job& job : jobs) run = run > 0 ? run_of(job, run, interleaved) : 0;
  return run;
}

/// 0 if nothing is copied.
int rest_run_of(std::span<const Job> jobs) {
  if (jobs.front().rest == 0 && jobs.back().rest == 0) return 0;
  int run = longest_run(jobs[0].layout.operands[0].dtype);
  for (const Job& job : jobs) run = common_run(run, job.rest, std::span(job.layout.operands).subspan(Job::kOutRest));
  return run;
}

}  // namespace

void rotary(Gpu& gpu, std::span<const RotaryJob> jobs, const Context& context) {
  static_assert(int{tw::RotaryArguments::kOperands} == Job::kOperands);
  const Job& query = jobs.front();
  const Job& key = jobs.back();
  const int interleaved_run = run_of(jobs, true);
  const bool interleaved = interleaved_run > 0;
  const int run = interleaved ? interleaved_run : run_of(jobs, false);
  const int items = std::max(interleaved ? 2 : 1, 4 / run);
  tw::RotaryArguments a{.query = set_of<Job::kOperands>("rotary", query.layout),
                        .key = set_of<Job::kOperands>("rotary", key.layout),
                        .query_rest = query.rest,
                        .key_rest = key.rest,
                        .sign = query.inverse ? -1.F : 1.F};
  const int64_t query_blocks = spread(a.query.shape, run * items);
  const int64_t key_blocks = jobs.size() > 1 ? spread(a.key.shape, run * items) : 0;
  a.query_blocks = static_cast<uint32_t>(query_blocks);
  const auto& operands = query.layout.operands;
  const RowKernel kernel{"rows/rotary.h", "rotary", "RotaryArguments",
                         concat("using Element = ", expr::device_type_name(operands[0].dtype),
                                ";\nusing Angle = ", expr::device_type_name(operands[Job::kCos].dtype),
                                ";\nstatic constexpr int kRun = ", run, ", kItems = ", items, ", kRestRun = ",
                                rest_run_of(jobs), ";\nstatic constexpr bool kInterleaved = ", interleaved,
                                ", kFullTables = ", query.has_full_tables(), ";\n")};
  kernel.launch(gpu, query_blocks + key_blocks, a, context);
}

}  // namespace tilewright::gpu
