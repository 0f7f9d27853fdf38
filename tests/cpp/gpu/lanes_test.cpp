// Shuffles, votes, row reductions, copies and atomics in every dialect.
#include "gpu/support.h"

namespace tilewright::test {
namespace {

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

class Lanes : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    alignas(16) std::array<int32_t, 128 * 4> chunks{};
    for (size_t n = 0; n < chunks.size(); ++n) chunks[n] = static_cast<int32_t>(n);
    run(gpu, test_kernel("lanes"), 2, 128, 256 * 16, std::array<void*, 3>{chunks.data(), seen.data(), &totals});
  }

  gpu::Gpu& gpu = emulator::test_gpu(GetParam());
  const int wave = gpu.properties().wave_size;
  std::array<Seen, 256> seen{};
  Totals totals{};
};

TEST_P(Lanes, SeeEachOther) {
  for (int n = 0; n < 256; ++n) {
    SCOPED_TRACE(n);
    const int thread = n % 128;
    const int first = thread / wave * wave;
    const int64_t source = first + (thread + 3) % wave;
    uint64_t votes = 0;
    for (int lane = 0; lane < wave; ++lane) votes |= static_cast<uint64_t>((first + lane) % 3 == 0) << lane;
    ASSERT_EQ(seen[n].wave, thread / wave);
    ASSERT_EQ(seen[n].shuffled, (source << 32) + 2 * source);
    ASSERT_EQ(seen[n].exchanged, thread ^ (wave / 2 + 1));
    ASSERT_EQ(seen[n].votes, votes);
    ASSERT_EQ(seen[n].bit_counts, thread == 0 ? 646400 : thread % 62 * 10000 + (61 - thread % 62) * 100 + 2);
    ASSERT_EQ(seen[n].copied, (127 - thread) % 5 == 0 ? 0 : (127 - thread) * 4 + 3);
    ASSERT_EQ(seen[n].run_is_consecutive, 1);
    ASSERT_EQ(seen[n].row_max, 100 * seen[n].row + 15);
    ASSERT_EQ(seen[n].row_sum, 1600 * seen[n].row + 120);
  }
}

TEST_P(Lanes, AddAtomically) {
  EXPECT_EQ(totals.wide, 128);
  EXPECT_EQ(totals.narrow, 64);
  EXPECT_EQ(totals.tickets, uint64_t{255 * 128} << 32);
  EXPECT_EQ(totals.most, 63 * 64);
}

INSTANTIATE_TEST_SUITE_P(Emulated, Lanes, testing::Values("sm_80", "gfx942", "gfx1100", "xe2"), name_of);
INSTANTIATE_TEST_SUITE_P(Sycl, Lanes, testing::ValuesIn(sycl_gpus()), name_of);

}  // namespace
}  // namespace tilewright::test
