#include <gtest/gtest.h>

#include <cstdlib>

#include "tilewright/cpu.h"

namespace tilewright::test {
namespace {

/// A run under an emulator names what that CPU should get, so that a silent fallback cannot pass for it.
TEST(InstructionSet, TheDefaultIsTheBestThatTheCpuHas) {
  const char* expected = std::getenv("TILEWRIGHT_TEST_EXPECTED_CPU");
  if (expected == nullptr) GTEST_SKIP() << "TILEWRIGHT_TEST_EXPECTED_CPU is not set";
  EXPECT_EQ(cpu::instruction_set(), expected);
  EXPECT_EQ(cpu::supported_instruction_sets().front(), expected);
}

}  // namespace
}  // namespace tilewright::test
