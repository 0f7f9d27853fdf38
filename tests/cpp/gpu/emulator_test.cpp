// The emulator must catch what a card would punish.
#include "gpu/support.h"

namespace tilewright::test {
namespace {

using testing::HasSubstr;

class Emulator : public testing::Test {
 protected:
  std::string error_in(std::string_view body, int blocks = 1, int threads = 64, int shared_bytes = 1024) {
    return error_of([&] { run(gpu, small_kernel(body), blocks, threads, shared_bytes, out.data()); });
  }

  gpu::Gpu& gpu = emulator::test_gpu("sm_80");
  alignas(16) std::array<int32_t, 128> out{};
};

TEST_F(Emulator, FindsDeadlocksAndRecovers) {
  EXPECT_THAT(error_in("if (lane_index() < 5) ballot(true);"), HasSubstr("deadlock: thread 0 waits"));
  EXPECT_THAT(error_in("if (lane_index() < 5) sync_block(); else sync_wave();"), HasSubstr("deadlock: thread 5 waits"));
  EXPECT_THAT(error_in("if (lane_index() < 5) ballot(true); else sync_wave();"), HasSubstr("different instructions"));
  EXPECT_THAT(error_in("while (ballot(*out == 0)) pause();"), HasSubstr("deadlock: threads spin"));
  EXPECT_EQ(error_in("if (wave_index() == 1) return; sync_block(); *out = 1;"), "");
  EXPECT_EQ(out[0], 1);
}

TEST_F(Emulator, FindsMisalignedAccesses) {
  EXPECT_THAT(error_in("*reinterpret_cast<Chunk*>(out + 2) = Chunk{};"),
              HasSubstr("a misaligned access at kernel.cpp:4"));
  EXPECT_THAT(error_in("copy_async(shared_memory(), out + 1, true);"), HasSubstr("from a misaligned place"));
  EXPECT_THAT(error_in("load_left<Float16>(shared_memory(), 20);"), HasSubstr("ldmatrix"));
}

TEST_F(Emulator, KeepsKernelsWithinTheirSharedMemory) {
  EXPECT_THAT(error_in("shared_memory()[1024] = 0;"), HasSubstr("outside the 1024 bytes"));
  EXPECT_THAT(error_in("copy_async(shared_memory() + 1024, out, true);"), HasSubstr("outside shared memory"));
  EXPECT_EQ(error_in("", 1, 64, 163 * 1024), "");
  EXPECT_THAT(error_in("", 1, 64, 163 * 1024 + 1), HasSubstr("bytes of shared memory, but emulated sm_80 has 166912"));
}

TEST_F(Emulator, ChecksTheLaunch) {
  EXPECT_THAT(error_in("", 1, 96), HasSubstr("it allows 64 threads"));
  EXPECT_THAT(error_in("", 1, 40), HasSubstr("not whole waves"));
  EXPECT_THAT(error_of([&] { run(gpu, small_kernel(""), 1, 64, 0, 0); }), HasSubstr("has 8 bytes, not 4"));
  EXPECT_THAT(error_of([&] { run(emulator::test_gpu("gfx942"), small_kernel(""), 1 << 26, 64, 0, out.data()); }),
              HasSubstr("can launch 67108863"));
  EXPECT_EQ(error_in("*out = 1;", 0), "");
  EXPECT_EQ(out[0], 0);
}

TEST_F(Emulator, CopiesLandOnlyAtTheirWait) {
  out[0] = 7;
  ASSERT_EQ(error_in(R"(
    auto* words = reinterpret_cast<int32_t*>(shared_memory());
    if (thread_index() != 0) return;
    words[0] = 5;
    copy_async(words, out, true);
    wait_copies<0>();
    out[4] = words[0];
    commit_copies();
    wait_copies<1>();
    out[5] = words[0];
    wait_copies<0>();
    out[6] = words[0];)"),
            "");
  EXPECT_THAT(std::span(out).subspan(4, 3), testing::ElementsAre(-1, -1, 7));
}

TEST_F(Emulator, AMissingBarrierReadsPoisonInEitherDirection) {
  ASSERT_EQ(error_in(R"(
    auto* words = reinterpret_cast<int32_t*>(shared_memory());
    words[thread_index()] = 1;
    sync_wave();
    out[block_index() * 64 + thread_index()] = words[thread_index() ^ 32];)",
                     2),
            "");
  EXPECT_THAT((std::array{out[0], out[32], out[64], out[96]}), testing::ElementsAre(-1, 1, 1, -1));
}

TEST_F(Emulator, AFailedCompileCarriesTheLog) {
  EXPECT_THAT(error_in("no_such_function();"), HasSubstr("no_such_function"));
}

TEST_F(Emulator, StandsInForTheCpuUntilItIsTurnedOff) {
  emulator::emulate("sm_80");
  EXPECT_EQ(gpu::gpu_for({}), &gpu);
  emulator::emulate("");
  EXPECT_EQ(gpu::gpu_for({}), nullptr);
}

}  // namespace
}  // namespace tilewright::test
