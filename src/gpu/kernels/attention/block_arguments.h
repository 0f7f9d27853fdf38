// What the kernels for tables of blocks are told. The host includes this file too, after arguments.h.
#pragma once

namespace tw {

/// The values of tilewright::BlockState.
enum BlockState : uint8_t { kHiddenBlock, kPartialBlock, kFullBlock };

struct ClassifyArguments {
  AttentionArguments attention;  ///< Its tiles are the blocks. It has one sequence, or head, if all are alike.
  uint8_t* states;
  int64_t batches;
  int64_t heads;
  int32_t columns_per_wave;
};

struct BlockListArguments {
  RowTensor counts, indices;  ///< Null if the list was left out.
  int32_t wide_counts, wide_indices;
  int64_t width;
};

struct TabulateArguments {
  BlockListArguments partial, full;
  uint8_t* states;
  int32_t* reach;
  volatile int32_t* faults;
  int32_t heads, rows, columns;
};

}  // namespace tw
