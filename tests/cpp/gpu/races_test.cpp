// A watched kernel must fail for each kind of race, and pass once that is mended.
#include "gpu/support.h"

namespace tilewright::test {
namespace {

using testing::HasSubstr;

class Races : public testing::Test {
 protected:
  /// Of two waves. `words` and `base` are the start of shared memory.
  std::string error_in(std::string_view body, int blocks = 1) {
    gpu::KernelSource source =
        small_kernel(concat("using namespace hopper; auto* words = reinterpret_cast<int32_t*>(shared_memory());\n",
                            "const uint32_t base = shared_address(words); const int t = thread_index();\n", body));
    source.text.insert(0, "#include \"hopper/instructions.h\"\n");
    return error_of([&] { run(emulator::test_gpu("watched:sm_90"), source, blocks, 64, 16384, out.data()); });
  }

  /// `cure` goes between the two parts.
  void expect_race(std::string_view first, std::string_view cure, std::string_view second, std::string_view message) {
    EXPECT_THAT(error_in(concat(first, second)), HasSubstr(message)) << first << second;
    EXPECT_EQ(error_in(concat(first, cure, second)), "") << first << cure << second;
  }

  alignas(16) std::array<int32_t, 128> out{};
};

TEST_F(Races, BetweenWaves) {
  expect_race("if (t == 0) words[1] = 1; sync_wave();", "sync_block();", "if (t == 40) *out = words[1];",
              "byte 4 of shared memory: no barrier separates a write by thread 0 of block 0 from a read by thread 40");
  expect_race("out[t] = *words;", "sync_block();", "if (t == 63) *words = 1;", "a read by thread 0");
}

TEST_F(Races, BetweenLanesThatOnlyVote) {
  expect_race("words[t] = t; ballot(true);", "sync_wave();", "out[t] = words[t ^ 1];", "a race");
}

TEST_F(Races, ThroughEachWayOfLoading) {
  for (const char* load : {"out[t] = to_float(*reinterpret_cast<BFloat16*>(words));",
                           "out[t] = bit_cast<Words<8>>(*reinterpret_cast<Tile*>(words)).x[0];",
                           "out[t] = [](Tile tile) { return tile.x[0]; }(*reinterpret_cast<Tile*>(words));",
                           "load_left<Float16>(shared_memory(), 16);"}) {
    EXPECT_THAT(error_in(concat("if (t == 0) *words = 1; sync_wave();", load)), HasSubstr("a race")) << load;
  }
}

TEST_F(Races, ThroughAStoreOfWhatAFunctionReturns) {
  expect_race("if (t == 0) *reinterpret_cast<Tile*>(words) = [] { return Tile{}; }();", "sync_block();",
              "out[t] = *words;", "a race");
}

TEST_F(Races, WithACopyThatHasNotLanded) {
  expect_race("if (t == 0) copy_async(words, out, true); commit_copies(); sync_block(); wait_copies<0>();",
              "sync_block();", "out[64 + t] = *words;", "a race");
}

TEST_F(Races, NotBetweenWritesOfOneValueOrAtomics) {
  EXPECT_EQ(error_in("*words = 7; out[0] = *words; atomic_add(out + 1, 1); shared_memory()[64 + t] = t;", 2), "");
  EXPECT_THAT(error_in("*words = t;"), HasSubstr("a write by thread 0 of block 0 from a write by thread 1"));
  EXPECT_THAT(error_in("if (t == 0) *out = 0; atomic_add(out, 1);"), HasSubstr("from an atomic by thread 1"));
}

TEST_F(Races, BetweenBlocks) {
  EXPECT_THAT(error_in("sync_block(); if (t == 0) *out += 1; sync_block();", 2),
              HasSubstr("global memory: no barrier separates a write by thread 0 of block 0 from a read by thread 0 of "
                        "block 1"));
}

TEST_F(Races, AroundHoppersBarriers) {
  expect_race(
      "if (t == 0) barrier_init(base + 64, 1); sync_block(); if (t == 0) *words = 1;"
      "if (t == 0) barrier_arrive(base + 64);",
      "barrier_wait(base + 64, 0);", "out[t] = *words;", "a race");
  expect_race("if (t == 0) barrier_init(base + 64, 1); sync_block(); if (t == 1) *words = 1;", "sync_wave();",
              "if (t == 0) barrier_arrive(base + 64); barrier_wait(base + 64, 0); if (t > 31) out[t] = *words;",
              "a race");
  expect_race("if (t == 0) *words = 1;", "if (t < 32) named_arrive(1, 64); else named_sync(1, 64);",
              "if (t > 31) out[t] = *words;", "a race");
}

TEST_F(Races, WithAProductThatLacksItsFenceOrItsWait) {
  const std::string_view start =
      "sync_block(); Tile d[4]; const uint64_t matrix = uint64_t{1} << 62 | uint64_t{64} << 32;"
      "wgmma_begin(); wgmma<Float16, 64, false>(d, matrix, matrix, 0); wgmma_commit();";
  expect_race("words[t] = 0;", "fence_async_proxy();", concat(start, "wgmma_wait<0>();"), "no fence_async_proxy");
  expect_race(start, "wgmma_wait<0>();", "sync_block(); if (t == 0) *words = 0; wgmma_wait<0>();", "a wgmma");
}

TEST_F(Races, AndReadsOutsideSharedMemory) {
  EXPECT_THAT(error_in("out[t] = words[4096];"), HasSubstr("an access outside shared memory"));
}

}  // namespace
}  // namespace tilewright::test
