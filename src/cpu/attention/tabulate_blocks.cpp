#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"
#include "cpu/attention/blocks.h"

namespace tilewright::cpu {
namespace {

/// One row of a table, while it is being filled.
struct TableRow {
  int64_t b;
  int64_t h;
  int64_t row;
  BlockState* states;
  int64_t columns;
  int64_t first = columns;
  int64_t end = 0;

  void enter(const BlockList& list, std::string_view prefix, BlockState state) {
    const int64_t width = list.indices.sizes[3];
    const int64_t count = read_int(list.counts, list.counts.offset(b, h, row));
    require<std::out_of_range>(count >= 0 && count <= width, "block mask: ", prefix, "kv_num_blocks[", b, ",", h, ",",
                               row, "] is ", count, ", but must lie in [0, ", width, "]");
    const int64_t limit = std::max(columns, width);
    for (int64_t n = 0; n < count; ++n) {
      const int64_t column = read_int(list.indices, list.indices.offset(b, h, row, n));
      require<std::out_of_range>(column >= 0 && column < limit, "block mask: ", prefix, "kv_indices[", b, ",", h, ",",
                                 row, ",", n, "] is ", column, ", but the keys have ", columns, " blocks");
      if (column >= columns) continue;
      states[column] = state;
      first = std::min(first, column);
      end = std::max(end, column + 1);
    }
  }
};

}  // namespace

void tabulate_blocks(const BlockList& partial, const BlockList& full, const BlockTable& table) {
  const auto& sizes = table.states.sizes;
  auto* states = static_cast<BlockState*>(table.states.data);
  auto* reach = static_cast<int32_t*>(table.reach.data);
  for (int64_t n = 0; n < sizes[0] * sizes[1] * sizes[2]; ++n) {
    TableRow row{n / sizes[2] / sizes[1], n / sizes[2] % sizes[1], n % sizes[2], states + n * sizes[3], sizes[3]};
    std::fill_n(row.states, row.columns, BlockState::Hidden);
    row.enter(partial, "", BlockState::Partial);
    if (full.counts) row.enter(full, "full_", BlockState::Full);
    reach[2 * n] = static_cast<int32_t>(row.first);
    reach[2 * n + 1] = static_cast<int32_t>(row.end);
  }
}

}  // namespace tilewright::cpu
