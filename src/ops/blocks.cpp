// The front ends of the operations on tables of blocks.
#include "tilewright/blocks.h"

#include <array>

#include "core/scalar.h"
#include "cpu/attention/blocks.h"
#include "gpu/attention/blocks.h"
#include "gpu/dispatch.h"
#include "ops/checker.h"
#include "tilewright/attention.h"

namespace tilewright {
namespace {

using ops::Checker;

void check_states(const Checker& check, const TensorView& states) {
  check.tensor("states", states, 4);
  check.dtype("states", states, DType::UInt8);
  check.that(states.is_contiguous(), "states must be contiguous");
}

int64_t count_blocks(const Checker& check, std::string_view side, int64_t length, int64_t block_size) {
  check.that(length >= 0 && length <= kMaxSequenceLength, "the ", side, " length must lie in [0, ", kMaxSequenceLength,
             "], but is ", length);
  check.that(block_size > 0 && block_size <= kMaxSequenceLength, "the ", side, " block size must lie in [1, ",
             kMaxSequenceLength, "], but is ", block_size);
  return ceil_div(length, block_size);
}

void check_masked_table(const Checker& check, const Function& mask, const BlockGrid& grid, const TensorView& states) {
  check_states(check, states);
  check.shape(
      "states", states,
      std::array{states.sizes[0], states.sizes[1], count_blocks(check, "query", grid.query_length, grid.block_queries),
                 count_blocks(check, "key", grid.key_length, grid.block_keys)});
  check.that(static_cast<bool>(mask), "mask is missing");
  check.function(mask, expr::Role::Mask);
}

void check_list(const Checker& check, const BlockList& list, std::string_view counts, std::string_view indices,
                const TensorView& states) {
  check.indices(counts, list.counts, 3);
  check.shape(counts, list.counts, states.shape().first(3));
  check.indices(indices, list.indices, 4);
  check.shape(indices, list.indices,
              std::array{states.sizes[0], states.sizes[1], states.sizes[2], list.indices.sizes[3]});
}

}  // namespace

void classify_blocks(const Function& mask, const BlockGrid& grid, const TensorView& states, const Context& context) {
  check_masked_table({"classify_blocks", "the block mask", states.device}, mask, grid, states);
  if (states.numel() == 0) return;
  gpu::dispatch("classify_blocks", states.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::classify_blocks(*gpu, mask, grid, states, context);
    cpu::classify_blocks(mask, grid, states, context);
  });
}

bool bounds_imply_blocks(const Function& mask, const BlockGrid& grid, int64_t batch, int64_t heads,
                         const TensorView& states, const Context& context) {
  const Checker check("block mask", "the block mask", states.device);
  check_masked_table(check, mask, grid, states);
  check.that(states.device.type == DeviceType::Cpu, "states must be on the CPU, as the answer would wait for a GPU");
  check.that(batch >= 0 && heads >= 0, "batch and heads must not be negative, but are ", batch, " and ", heads);
  return states.numel() > 0 && batch > 0 && heads > 0 &&
         cpu::bounds_imply_blocks(mask, grid, batch, heads, states, context);
}

void tabulate_blocks(const BlockList& partial, const BlockList& full, const BlockTable& table, const Context& context) {
  const TensorView& states = table.states;
  const Checker check("block mask", "kv_num_blocks", states.device);
  check_states(check, states);
  check.like("reach", table.reach, std::array<int64_t, 4>{states.sizes[0], states.sizes[1], states.sizes[2], 2},
             DType::Int32);
  check.that(table.reach.is_contiguous(), "reach must be contiguous");
  check_list(check, partial, "kv_num_blocks", "kv_indices", states);
  if (full.counts || full.indices) check_list(check, full, "full_kv_num_blocks", "full_kv_indices", states);
  gpu::dispatch("block mask", states.device, [&](gpu::Gpu* gpu) {
    if (gpu != nullptr) return gpu::tabulate_blocks(*gpu, partial, full, table, context);
    cpu::tabulate_blocks(partial, full, table);
  });
}

}  // namespace tilewright
