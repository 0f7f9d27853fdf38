// The drivers against a mock, and HIP against the real runtime as far as it goes without a card.
#include "gpu/runtime/driver.h"

#include "gpu/mock/state.h"
#include "gpu/support.h"

namespace tilewright::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Driver : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    state = {.current_device = 0};
    if (is_cuda && library.find<void()>("cuInit") == nullptr) SKIP_FOR_LACK_OF("the mock was built without cuda.h");
    const std::string lack =
        error_of([&] { gpu::vendor_compiler(is_cuda ? gpu::Dialect::Nvidia : gpu::Dialect::Cdna); });
    if (!lack.empty()) SKIP_FOR_LACK_OF(lack);
  }

  void launch(gpu::Gpu& gpu, int shared_bytes = 0) {
    std::array<int32_t, 4> out{};
    const int32_t* argument = out.data();
    gpu.launch(gpu.kernel(small_kernel("")), {3, 64, shared_bytes, static_cast<const void*>(&argument), 8}, context);
    EXPECT_EQ(out[0], 1);
  }

  const bool is_cuda = std::string_view(GetParam()) == "cuda";
  const gpu::Library library{"libmock_driver.so", {TILEWRIGHT_MOCK_DIRECTORY}};
  MockState& state = *library.find<MockState*()>("mock_state")();
  const std::unique_ptr<gpu::Driver> driver = is_cuda ? gpu::cuda_driver(library) : gpu::hip_driver(library);
  const Context context{.stream = reinterpret_cast<void*>(5)};
};

TEST_P(Driver, DescribesACardWithoutStartingAContext) {
  EXPECT_EQ(driver->missing_calls(), "");
  EXPECT_EQ(driver->name(), is_cuda ? "CUDA 13.1" : "HIP 7.1");
  EXPECT_EQ(driver->device_count(), 2);
  const gpu::Properties card = driver->properties(1);
  EXPECT_EQ(card.name, "Mock");
  EXPECT_EQ(card.architecture, is_cuda ? "sm_90" : "gfx942");
  EXPECT_EQ(card.processors, 11);
  EXPECT_EQ(card.shared_bytes, 60000);
  EXPECT_EQ(state.contexts_started, 0);
}

TEST_P(Driver, RefusesAnOldCard) {
  state.cuda_version = 75;
  state.amd_architecture = "gfx1030";
  EXPECT_THAT(error_of([&] { static_cast<void>(driver->open(0)); }),
              HasSubstr(is_cuda ? "'sm_75' is not" : "'gfx1030' is not"));
}

TEST_P(Driver, QueuesOnItsOwnDeviceAndRestoresTheCurrentOne) {
  const auto gpu = driver->open(1);
  gpu->kernel(small_kernel(""));
  // A CUDA thread may have no context at all.
  for (const int current : {1, 0, is_cuda ? -1 : 0}) {
    state.current_device = current;
    state.queued.clear();
    {
      gpu::Scratch scratch(*gpu, context);
      gpu->clear(scratch.allocate<float>(6), 24, context);
      launch(*gpu, 59000);
    }
    EXPECT_THAT(state.queued, ElementsAre("allocate 24 on device 1, stream 5", "fill 24 with 0 on device 1, stream 5",
                                          "small 3x64 on device 1, stream 5", "free on device 1, stream 5"));
    EXPECT_EQ(state.current_device, current);
  }
}

TEST_P(Driver, TakesScratchFromTheCallersWorkspace) {
  struct Fixed final : Workspace {
    void* allocate(size_t /*bytes*/) override { return this; }
  } workspace;
  EXPECT_EQ(gpu::Scratch(*driver->open(0), {.workspace = &workspace}).allocate<char>(8),
            static_cast<void*>(&workspace));
  EXPECT_THAT(state.queued, testing::IsEmpty());
}

TEST_P(Driver, FirstUseWorksDuringACapture) {
  state.cuda_version = 80;
  state.capturing = true;
  const auto gpu = driver->open(1);
  EXPECT_EQ(gpu->fault_words()[7], 0);
  launch(*gpu);
  launch(*gpu);
  EXPECT_THAT(state.queued,
              ElementsAre(testing::MatchesRegex("self_test 1x.. on device 1, stream 99"), "wait on device 1, stream 99",
                          "small 3x64 on device 1, stream 5", "small 3x64 on device 1, stream 5"));
  EXPECT_FALSE(state.relaxed);
  EXPECT_EQ(state.own_streams, 0);
}

TEST_P(Driver, AFailedLaunchRaises) {
  const auto gpu = driver->open(1);
  launch(*gpu);
  state.launches_fail = true;
  EXPECT_THAT(error_of([&] { launch(*gpu); }),
              testing::ContainsRegex("LaunchKernel failed: mock error .* error 1.*small"));
  EXPECT_EQ(state.current_device, 0);
}

INSTANTIATE_TEST_SUITE_P(Mock, Driver, testing::Values("cuda", "hip"), name_of);

class Hopper : public Driver {};

TEST_P(Hopper, TensorMapsCountDimensionsFromTheInnermost) {
  const auto gpu = driver->open(1);
  alignas(16) const char data = 0;
  const auto map = [&](DType dtype, int columns, int swizzle_bytes) {
    const TensorView tensor(&data, dtype, std::array<int64_t, 4>{1, 3, 100, 60}, std::array<int64_t, 4>{7, 64, 192, 1});
    gpu->tensor_map(tensor, std::array{1, 1, 128, columns}, swizzle_bytes);
    return state.queued.back();
  };
  EXPECT_EQ(map(DType::BFloat16, 64, 128),
            "bfloat16, sizes 60 100 3 1, steps 384 128 128, box 64 128 1 1, every 1 1 1 1, swizzle 128 on device 1, "
            "stream 0");
  EXPECT_THAT(map(DType::Float16, 32, 64), testing::MatchesRegex("float16, .*swizzle 64.*"));
  EXPECT_THAT(map(DType::Float32, 32, 128), testing::StartsWith("float32"));
  EXPECT_THAT(error_of([&] { map(DType::Float32, 64, 128); }), HasSubstr("rows of 256 bytes"));
}

INSTANTIATE_TEST_SUITE_P(Mock, Hopper, testing::Values("cuda"), name_of);

[[noreturn]] void describe_real_hip() {
  const auto hip = gpu::hip_driver(gpu::hip_library());
  const std::string error = error_of([&] { std::fprintf(stderr, "%d devices; ", hip->device_count()); });
  std::fprintf(stderr, "%s; %s; lacks [%s]", error.c_str(), hip->name().c_str(), hip->missing_calls().c_str());
  std::_Exit(0);
}

TEST(RealHipDeathTest, HasEveryCallAndSaysWhenThereIsNoCard) {
  const std::filesystem::path libraries = gpu::directory_from("ROCM_PATH", "lib");
  if (!std::filesystem::exists(libraries / "libamdhip64.so")) SKIP_FOR_LACK_OF("ROCM_PATH names no HIP runtime");
  // It may need a later C++ library than this process has, so it gets a process of its own.
  const Setting path("LD_LIBRARY_PATH", libraries.c_str());
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(describe_real_hip(), testing::ExitedWithCode(0),
              "(devices; |no ROCm-capable device is detected .HIP error 100.); HIP [6-9]\\.[0-9]+; lacks \\[\\]");
}

}  // namespace
}  // namespace tilewright::test
