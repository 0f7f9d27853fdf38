// Blocks of 128 threads use everything by which threads work together.
#include "dialect/dialect.h"

namespace tw {

struct Seen {
  int64_t shuffled;
  uint64_t votes;
  int32_t wave, exchanged, copied, bit_counts;
  int32_t run_is_consecutive, row;
  float row_max, row_sum;
};

struct Totals {
  double wide;
  uint64_t tickets;
  float narrow;
  int32_t count, most;
};

struct Arguments {
  const Chunk* chunks;
  Seen* seen;
  Totals* totals;
};

TW_KERNEL(lanes, 128, 1)(const TW_GRID_CONSTANT Arguments p) {
  const int thread = thread_index();
  const int lane = lane_index();
  Seen& seen = p.seen[block_index() * 128 + thread];
  seen.wave = wave_index();
  seen.shuffled = shuffle((int64_t{thread} << 32) + 2 * thread, (lane + 3) % kWaveSize);
  seen.exchanged = shuffle_xor(thread, kWaveSize / 2 + 1);
  seen.votes = ballot(thread % 3 == 0);
  const uint64_t bits = thread == 0 ? 0 : uint64_t{5} << thread % 62;
  seen.bit_counts = count_trailing_zeros(bits) * 10000 + count_leading_zeros(bits) * 100 + popcount(bits);

  auto* shared = reinterpret_cast<Chunk*>(shared_memory());
  copy_async(shared + thread, thread % 5 == 0 ? nullptr : p.chunks + thread, thread % 5 != 0);
  commit_copies();
  copy_async(shared + 128 + thread, p.chunks, true);
  commit_copies();
  wait_copies<1>();
  sync_block();
  seen.copied = shared[127 - thread].x[3];
  wait_copies<0>();

  // Of the tile whose element [m][n] is 100 m + (7 n + m) % 16.
  constexpr int kSlot = kLaneRows - 1;
  float most = -1;
  float sum = 0;
  seen.run_is_consecutive = 1;
  TW_UNROLL
  for (int e = 0; e < kTileElements; ++e) {
    if (e % kColumnRun != 0 && (tile_column(e) != tile_column(e - 1) + 1 || row_slot(e) != row_slot(e - 1))) {
      seen.run_is_consecutive = 0;
    }
    if (row_slot(e) != kSlot) continue;
    const float x = 100 * tile_row(kSlot) + (7 * tile_column(e) + tile_row(kSlot)) % 16;
    most = max_number(most, x);
    sum += x;
  }
  seen.row = tile_row(kSlot);
  seen.row_max = row_max(most);
  seen.row_sum = row_sum(sum);

  Totals& totals = *p.totals;
  atomic_add(&totals.wide, 0.5);
  atomic_add(&totals.narrow, 0.25F);
  atomic_add(&totals.tickets, static_cast<uint64_t>(atomic_add(&totals.count, 1)) << 32);
  atomic_max(&totals.most, thread * (127 - thread));
}

}  // namespace tw
