// The SYCL driver as a C++ program uses it, and XMX as far as it can be checked without a card.
#include "gpu/runtime/sycl.h"

#include "emulator/tools.h"
#include "gpu/support.h"
#include "tilewright/attention.h"

namespace tilewright::test {
namespace {

using testing::HasSubstr;

TEST(SyclCard, UsesXmxOnlyWhereItHasIt) {
  const gpu::Properties with = gpu::properties_of(gpu::SyclCard{"Arc B580", 20, 130048, true, true, true});
  EXPECT_EQ(with.architecture, "xe2");
  EXPECT_EQ(with.shared_bytes, 130048);
  const gpu::Properties without = gpu::properties_of(gpu::SyclCard{"Arc A770", 32, 64512, true, false, false});
  EXPECT_EQ(without.architecture, "xe1");
  EXPECT_FALSE(without.has_tf32);
  EXPECT_THAT(error_of([] { gpu::properties_of(gpu::SyclCard{"Other", 1, 1, false, false, false}); }),
              HasSubstr("Other has no sub-groups of 16"));
}

class Sycl : public testing::Test {
 protected:
  void SetUp() override {
    if (sycl_gpus().empty()) GTEST_SKIP() << "TILEWRIGHT_SYCL_ROOT is not set";
  }
};

TEST_F(Sycl, ProductsCompileToXmx) {
  const auto matrix_of = [](const char* card, const char* type) {
    run(emulator::test_gpu(concat("compile:", card)), test_kernel("products", type), 1, 16, 0, 0);
    const std::string report = emulator::take_reports();
    return report.substr(report.find("matrix="));
  };
  EXPECT_EQ(matrix_of("xe2", "BFloat16"), "matrix=dpas.bf16\n");
  EXPECT_EQ(matrix_of("xe2", "Float16"), "matrix=dpas.f16\n");
  EXPECT_EQ(matrix_of("xe2", "Tf32"), "matrix=dpas.tf32\n");
  EXPECT_EQ(matrix_of("xe2", "float"), "matrix=\n");
  EXPECT_EQ(matrix_of("xe1", "BFloat16"), "matrix=\n");
}

TEST_F(Sycl, IntelsGpuCompilerMakesXmxInstructionsOfThem) {
  if (!emulator::run_program({"ocloc", "--help"}).succeeded) SKIP_FOR_LACK_OF("ocloc is not installed");
  // Debian's release predates the function for TF32.
  for (const auto& [type, operand] : {std::pair("BFloat16", ":bf"), std::pair("Float16", ":hf")}) {
    const emulator::TemporaryDirectory directory;
    const std::string root = directory.path();
    const std::string code = emulator::test_gpu("compile:xe2").kernel(test_kernel("products", type)).binary.code;
    const emulator::Outcome outcome = emulator::run_program(
        {"env", "IGC_ShaderDumpEnable=1", "IGC_DumpToCustomDir=" + root, "ocloc", "compile", "-spirv_input", "-device",
         "pvc", "-out_dir", root, "-file", directory.write("kernel.spv", code)});
    ASSERT_TRUE(outcome.succeeded) << outcome.output;
    std::string listing;
    for (const auto& entry : std::filesystem::directory_iterator(root)) {
      if (entry.path().extension() == ".asm") listing += emulator::read_file(entry.path());
    }
    EXPECT_THAT(listing, testing::ContainsRegex(concat("dpas[.]8x8[^\n]*", operand))) << type;
  }
}

TEST_F(Sycl, AFailedCompileCarriesTheLog) {
  EXPECT_THAT(error_of([] { emulator::test_gpu("sycl16:xe1").kernel(small_kernel("no_such_function();")); }),
              HasSubstr("no_such_function"));
}

TEST_F(Sycl, ADeviceThatCannotBuildXmxFallsBack) {
  gpu::Gpu& gpu = emulator::test_gpu("sycl16:xe2");
  int32_t out = 0;
  testing::internal::CaptureStderr();
  run(gpu, small_kernel("Tile c{}; multiply_add(c, to_left<Float16>(c), {}); *out = 5 + c.x[0];"), 1, 16, 0, &out);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("will use plain multiply-adds"));
  EXPECT_EQ(out, 5);
}

TEST_F(Sycl, AttentionRunsOnTheCallersQueueWithoutAWorkspace) {
  const gpu::SyclDriver& driver = gpu::sycl_driver();
  gpu::use_sycl([](int /*index*/) { return gpu::open_default_sycl_queue(); });
  void* const stream = gpu::open_default_sycl_queue();
  constexpr int kKeys = 256, kWidth = 16;
  float* memory = nullptr;
  ASSERT_EQ(driver.allocate(stream, sizeof(float) * (kKeys + 2) * kWidth, true, reinterpret_cast<void**>(&memory)),
            nullptr);
  float* const zeros = memory + kKeys * kWidth;
  float* const out = zeros + kWidth;
  for (int n = 0; n < (kKeys + 2) * kWidth; ++n) memory[n] = n < kKeys * kWidth ? static_cast<float>(n) : 0;

  const Device device{DeviceType::Gpu, 0};
  const TensorView keys(memory, DType::Float32, {1, 1, kKeys, kWidth}, device);
  // Split keys need scratch memory.
  attention({.query = {zeros, DType::Float32, {1, 1, 1, kWidth}, device}, .key = keys, .value = keys, .key_splits = 2},
            {.out = {out, DType::Float32, {1, 1, 1, kWidth}, device}}, {.stream = stream});
  ASSERT_EQ(driver.wait(stream), nullptr);
  for (int e = 0; e < kWidth; ++e) EXPECT_NEAR(out[e], (kKeys - 1) * kWidth / 2.0 + e, 1e-3);
  EXPECT_EQ(driver.release(stream, memory), nullptr);
  EXPECT_THAT(gpu::describe(), HasSubstr("\nintel compiler: SYCL kernel compiler"));
  gpu::use_sycl(nullptr);
}

}  // namespace
}  // namespace tilewright::test
