#include "cpu/attention/attention.h"

#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"
#include "cpu/attention/backward_job.h"
#include "cpu/attention/forward_job.h"
#include "cpu/attention/visibility.h"

namespace tilewright::cpu {
namespace {

std::string describe(const std::optional<PreparedFunction>& function) {
  if (!function) return "none";
  const auto operations = [](const Routine& routine) {
    const auto& nodes = routine.program.nodes;
    return std::count_if(nodes.begin(), nodes.end(), [](const expr::Node& node) { return arity(node.op) > 0; });
  };
  const CompiledFunction& code = *function->code;
  return concat(operations(code.pairs), " operations per pair, ", operations(code.rows), " per row, ",
                operations(code.columns), " per column; ", function->wide ? 64 : 32, "-bit integers",
                function->checked ? "; indices checked" : "");
}

std::string describe_sparsity(const AttentionPlan& plan, const ForwardSchedule& schedule) {
  Arena arena;
  Visibility visibility(plan, schedule.block_rows, kPrefillTileKeys, arena);
  const int lanes = plan.kernels.interpreter.lanes;
  int64_t all = 0;
  int64_t computed = 0;
  int64_t masked = 0;
  for (const RowBlock& block : schedule.blocks) {
    all += block.rows * block.sequence->key_length;
    visibility.begin_block(block, 0, block.sequence->key_length);
    while (visibility.next_tile()) {
      for (int row = 0; row < block.rows; row += lanes) {
        const Cover cover = visibility.cover(row / lanes);
        const int64_t rows = std::min(lanes, block.rows - row);
        computed += rows * std::max(0, cover.keys.size());
        masked += rows * std::max(0, cover.masked.size());
      }
    }
  }
  const auto percent = [&](int64_t part) { return (200 * part + all) / std::max<int64_t>(1, 2 * all); };
  return concat(percent(all - computed), "% of pairs skipped, ", percent(masked), "% masked one by one");
}

}  // namespace

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context) {
  const AttentionPlan plan(inputs, context);
  ForwardJob(plan, outputs).run(context);
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& saved,
                        const AttentionGradients& gradients, const Context& context) {
  const AttentionPlan plan(inputs, context);
  BackwardJob(plan, saved, gradients).run(context);
}

std::string explain_attention(const AttentionInputs& inputs, const Context& context, bool with_lse) {
  const AttentionPlan plan(inputs, context);
  const ForwardSchedule schedule(plan, with_lse);
  const auto& blocks = schedule.blocks;
  const auto decoded =
      std::count_if(blocks.begin(), blocks.end(), [](const RowBlock& block) { return block.few_rows; });
  const char* kernel = decoded == 0 ? "prefill" : (decoded == std::ssize(blocks) ? "decode" : "prefill and decode");
  return concat(
      "kernel: cpu ", kernel, "\ninstruction set: ", product_instructions(plan.in.query.dtype, plan.kernels.name),
      "\nthreads: ", plan.threads, "\ntasks: ", std::ssize(blocks) * schedule.splits, "\nkey splits: ", schedule.splits,
      "\nheads per block: ", plan.block_heads, "\nmask: ", describe(plan.mask), "\nscore: ", describe(plan.score),
      "\ntiles: ", describe_sparsity(plan, schedule));
}

}  // namespace tilewright::cpu
