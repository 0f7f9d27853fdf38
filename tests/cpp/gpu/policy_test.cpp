// Which cards are supported, and which precision each gives to fp32.
#include "gpu/runtime/architecture.h"
#include "gpu/runtime/precision.h"
#include "gpu/support.h"

namespace tilewright::test {
namespace {

using enum Precision;

/// For flags of IEEE and then of TF32: when the call names nothing, IEEE and TF32.
std::string choices(std::string_view architecture) {
  std::string letters;
  for (const Precision flags : {Ieee, Tf32}) {
    for (const auto named : {std::optional<Precision>(), std::optional(Ieee), std::optional(Tf32)}) {
      letters += gpu::choose_precision(flags, named, gpu::properties_of(architecture)) == Tf32 ? 'T' : 'I';
    }
  }
  return letters;
}

TEST(PrecisionPolicy, NvidiaFollowsTheCallAndThenTheFlags) {
  for (const char* card : {"sm_80", "sm_89", "sm_90", "sm_100", "sm_120"}) EXPECT_EQ(choices(card), "IITTIT") << card;
}

TEST(PrecisionPolicy, AmdIgnoresTheFlags) {
  EXPECT_EQ(choices("gfx942"), "IITIIT");
  for (const char* card : {"gfx90a", "gfx950", "gfx1100", "gfx1201"}) EXPECT_EQ(choices(card), "IIIIII") << card;
}

TEST(PrecisionPolicy, IntelFollowsTheFlagsWhereItHasTf32) {
  EXPECT_EQ(choices("xe2"), "IITTIT");
  EXPECT_EQ(choices("xe1"), "IIIIII");
}

TEST(Architecture, AnUnsupportedOneIsToldWhatIsNeeded) {
  for (const char* card : {"sm_75", "sm_", "sm_90x", "gfx908", "gfx1030", "gfx90", "gfx", "", "pvc", "xe", "xe3"}) {
    EXPECT_THAT(error_of([&] { gpu::properties_of(card); }),
                testing::HasSubstr(concat("'", card, "' is not supported. It needs NVIDIA sm_80 or later")));
  }
}

TEST(Architecture, AGpuThatTheCompilerLacksGetsNoTegraBinary) {
  constexpr std::array kNvrtc128Versions = {75, 80, 86, 87, 89, 90, 100, 101, 120};
  for (const auto& [device, expected] : {std::pair(103, 100), {88, 80}, {121, 120}, {87, 87}, {89, 89}, {101, 101}}) {
    EXPECT_EQ(gpu::select_nvidia_target(device, kNvrtc128Versions), expected) << device;
  }
}

TEST(TensorMap, NeedsAlignedContiguousRows) {
  alignas(16) const std::array<char, 32> data{};
  const auto fits = [&](std::array<int64_t, 3> sizes, std::array<int64_t, 3> strides, int offset = 0) {
    return gpu::fits_tensor_map({data.data() + offset, DType::BFloat16, sizes, strides});
  };
  EXPECT_TRUE(fits({2, 5, 60}, {64, 128, 1}));
  EXPECT_TRUE(fits({1, 5, 60}, {3, 128, 1}));
  EXPECT_FALSE(fits({2, 5, 60}, {64, 128, 1}, 2));
  EXPECT_FALSE(fits({2, 5, 60}, {60, 128, 1}));
  EXPECT_FALSE(fits({2, 5, 60}, {64, 128, 2}));
  EXPECT_FALSE(fits({2, 5, 60}, {0, 128, 1}));
  EXPECT_FALSE(fits({2, 0, 60}, {64, 128, 1}));
}

}  // namespace
}  // namespace tilewright::test
