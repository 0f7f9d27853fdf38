// A mask seen as a grid of blocks, as FlexAttention describes one. Attention needs none of this to skip hidden keys.
#pragma once

#include <cstdint>

#include "tilewright/context.h"
#include "tilewright/expr.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// An entry of a table of blocks, whose dtype is uint8.
enum class BlockState : uint8_t { Hidden, Partial, Full };

struct BlockGrid {
  int64_t query_length = 0;
  int64_t key_length = 0;
  int64_t block_queries = 128;
  int64_t block_keys = 128;
};

/// Fills `states`, contiguous [B, H, blocks of queries, blocks of keys], exactly. A block at an edge is judged by the
/// pairs that exist. The mask is evaluated only where its bounds leave a block open.
void classify_blocks(const Function& mask, const BlockGrid& grid, const TensorView& states,
                     const Context& context = {});

/// Whether the mask's bounds alone show that each block which `states` calls hidden or full is so, in each of `batch`
/// sequences and `heads` heads. The table then tells attention nothing new. Its first two dimensions repeat as needed.
bool bounds_imply_blocks(const Function& mask, const BlockGrid& grid, int64_t batch, int64_t heads,
                         const TensorView& states, const Context& context = {});

/// For each row of blocks, some of its columns, in any order.
struct BlockList {
  TensorView counts;   ///< [B, H, rows]
  TensorView indices;  ///< [B, H, rows, width]; entries past a row's count may hold anything
};

struct BlockTable {
  TensorView states;  ///< Contiguous [B, H, rows, columns]
  TensorView reach;   ///< Contiguous int32 [B, H, rows, 2]: a row's listed columns all lie in [first, end)
};

/// Turns lists into a table. `full` is optional, and wins where both name a block. Lists wider than the table may name
/// columns past it, which are left out; any other bad count or column throws std::out_of_range.
/// A GPU leaves it out, and a later call throws.
void tabulate_blocks(const BlockList& partial, const BlockList& full, const BlockTable& table,
                     const Context& context = {});

}  // namespace tilewright
