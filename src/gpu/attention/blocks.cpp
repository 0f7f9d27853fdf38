#include "gpu/attention/blocks.h"

#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"
#include "gpu/attention/call.h"
#include "gpu/kernels/attention/block_arguments.h"

namespace tilewright::gpu {
namespace {

static_assert(tw::kPartialBlock == static_cast<int>(BlockState::Partial) &&
              tw::kFullBlock == static_cast<int>(BlockState::Full));

/// A wave evaluates its open blocks one after another, so it takes several only once there are this many waves.
constexpr int64_t kWavesPerProcessor = 64;

tw::BlockListArguments list_of(const BlockList& list) {
  return {rows_of(list.counts), rows_of(list.indices), list.counts.dtype == DType::Int64 ? 1 : 0,
          list.indices.dtype == DType::Int64 ? 1 : 0, list.indices.sizes[3]};
}

}  // namespace

void classify_blocks(Gpu& gpu, const Function& mask, const BlockGrid& grid, const TensorView& states,
                     const Context& context) {
  // Batch items and heads that the mask cannot tell apart are classified once.
  const expr::Program& program = mask.definition->program();
  const int64_t batch = program.reads(expr::Input::Batch) ? states.sizes[0] : 1;
  const int64_t heads = program.reads(expr::Input::Head) ? states.sizes[1] : 1;
  const TensorView keys(nullptr, DType::Float32, {1, heads, grid.key_length, 0});
  AttentionInputs inputs{.query = {nullptr, DType::Float32, {batch, heads, grid.query_length, 0}},
                         .key = keys,
                         .value = keys,
                         .mask = mask};
  inputs.query.device = states.device;
  AttentionCall call(gpu, inputs, context);

  Tiling blocks{};
  blocks.block_rows = static_cast<int>(std::min(grid.block_queries, grid.query_length));
  blocks.stream_rows = static_cast<int>(std::min(grid.block_keys, grid.key_length));
  blocks.block_heads = 1;
  const Variant variant = call.variant(Pass::Forward, blocks);
  const int64_t rows = call.lay_out_tiles(variant);
  call.summarise_mask(variant);

  const int wave = gpu.properties().wave_size;
  const int64_t columns = states.sizes[3];
  const int64_t per_wave =
      std::clamp<int64_t>(rows * columns / (kWavesPerProcessor * gpu.properties().processors), 1, wave);
  const tw::ClassifyArguments arguments{call.arguments, static_cast<uint8_t*>(states.data), states.sizes[0],
                                        states.sizes[1], static_cast<int32_t>(per_wave)};
  const std::string config = concat("struct C {\nstruct Mask : ", variant.mask->body, "};\n");
  call.launch(kernel_source("attention/classify_blocks.h", config, "classify_blocks", wave, "ClassifyArguments"),
              rows * ceil_div(columns, per_wave), wave, 0, arguments);
}

void tabulate_blocks(Gpu& gpu, const BlockList& partial, const BlockList& full, const BlockTable& table,
                     const Context& context) {
  const auto& sizes = table.states.sizes;
  const int64_t rows = sizes[0] * sizes[1] * sizes[2];
  require(std::max(rows, sizes[3]) <= kMaxSequenceLength, "block mask: the blocks ", table.states,
          " are too many for a GPU");
  if (rows == 0) return;
  const tw::TabulateArguments arguments{list_of(partial),
                                        list_of(full),
                                        static_cast<uint8_t*>(table.states.data),
                                        static_cast<int32_t*>(table.reach.data),
                                        gpu.fault_words(),
                                        static_cast<int32_t>(sizes[1]),
                                        static_cast<int32_t>(sizes[2]),
                                        static_cast<int32_t>(sizes[3])};
  const int wave = gpu.properties().wave_size;
  const KernelSource source =
      kernel_source("attention/tabulate_blocks.h", "struct C;\n", "tabulate_blocks", wave, "TabulateArguments");
  gpu.launch(gpu.kernel(source), {rows, wave, 0, &arguments, sizeof(arguments)}, context);
}

}  // namespace tilewright::gpu
