// The vendors' compilers build the whole vocabulary for every supported family of cards.
#include "emulator/tools.h"
#include "gpu/support.h"
#include "tilewright/gpu.h"

namespace tilewright::test {
namespace {

using testing::HasSubstr;

/// For BFloat16, Float16, float and Tf32.
std::array<std::string, 4> instructions_of(std::string_view card) {
  if (card.starts_with("sm_")) {
    const std::string tf32 = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32";
    return {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
            tf32, tf32};
  }
  if (card.starts_with("gfx1")) return {"v_wmma_f32_16x16x16_bf16", "v_wmma_f32_16x16x16_f16", "", ""};
  if (card == "gfx90a")
    return {"v_mfma_f32_16x16x16bf16_1k", "v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x4f32", "v_mfma_f32_16x16x4f32"};
  return {"v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x4_f32",
          card == "gfx942" ? "v_mfma_f32_16x16x8_xf32" : "v_mfma_f32_16x16x4_f32"};
}

class Compile : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const std::string lack = error_of([&] { gpu = &emulator::test_gpu(concat("compile:", GetParam())); });
    if (!lack.empty()) SKIP_FOR_LACK_OF(lack);
    if (gpu->properties().dialect != gpu::Dialect::Nvidia &&
        !emulator::run_program({"llvm-objdump-22", "--version"}).succeeded) {
      SKIP_FOR_LACK_OF("llvm-objdump-22 is not installed");
    }
  }

  std::string report(const gpu::KernelSource& source) {
    run(*gpu, source, 1, 64, 0, 0);
    return emulator::take_reports();
  }

  gpu::Gpu* gpu = nullptr;
};

TEST_P(Compile, ProductsUseTheRightInstructionsAndDoNotSpill) {
  const auto expected = instructions_of(GetParam());
  for (size_t n = 0; const char* type : {"BFloat16", "Float16", "float", "Tf32"}) {
    EXPECT_THAT(report(test_kernel("products", type)),
                testing::EndsWith(" spill_bytes=0 stack_bytes=0 serialised=0 matrix=" + expected[n++] + "\n"));
  }
}

TEST_P(Compile, TheSelfTestHasTheFp8InstructionsThatTheHostExpects) {
  const std::string line = report({"#include \"dialect/self_test.h\"\n", "self_test"});
  const auto uses = [&](const char* on_nvidia, const char* on_amd) {
    return line.find(gpu->properties().dialect == gpu::Dialect::Nvidia ? on_nvidia : on_amd) != std::string::npos;
  };
  EXPECT_EQ(uses("f32.e4m3.e4m3", "_fp8_fp8"), gpu->properties().fp8.has_value()) << line;
  EXPECT_EQ(uses("f32.e5m2.e4m3", "_fp8_bf8"), gpu->properties().fp8 == DType::Float8E4M3) << line;
}

TEST_P(Compile, TheRestOfTheVocabularyDoesNotSpill) {
  for (const char* name : {"floats", "lanes"}) EXPECT_THAT(report(test_kernel(name)), HasSubstr(" spill_bytes=0 "));
}

TEST_P(Compile, ThePlainProductUsesNoMatrixInstruction) {
  gpu::KernelSource source = test_kernel("products", "BFloat16");
  source.text.insert(0, "#define TW_PLAIN_PRODUCTS\n");
  EXPECT_THAT(report(source), testing::EndsWith(" matrix=\n"));
}

TEST_P(Compile, AFailureCarriesTheLog) {
  EXPECT_THAT(error_of([&] { gpu->kernel(small_kernel("no_such_function();")); }), HasSubstr("no_such_function"));
}

INSTANTIATE_TEST_SUITE_P(Vendor, Compile,
                         testing::Values("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950",
                                         "gfx1100", "gfx1201"),
                         name_of);

class Reports : public Compile {};

TEST_P(Reports, ShowSpills) {
  // Blocks this large leave a thread 128 registers at most.
  const gpu::KernelSource source{R"(#include "dialect/dialect.h"
    namespace tw {
    TW_KERNEL(crowded, 1024, 1)(volatile float* memory) {
      float held[200];
      TW_UNROLL
      for (int n = 0; n < 200; ++n) held[n] = memory[thread_index()];
      TW_UNROLL
      for (int n = 0; n < 200; ++n) memory[thread_index()] = held[n];
    }})",
                                 "crowded"};
  EXPECT_THAT(report(source), testing::ContainsRegex(" spill_bytes=[1-9]"));
}

TEST_P(Reports, CompilingAheadFillsTheCache) {
  const emulator::TemporaryDirectory directory;
  const Setting setting("TILEWRIGHT_CACHE", directory.path().c_str());
  const std::string lack = error_of([] { gpu::compile_for(GetParam()); });
  if (!lack.empty()) SKIP_FOR_LACK_OF(lack);
  int32_t out = 0;
  run(*gpu::gpu_for({}), small_kernel("*out = 1;"), 1, 64, 0, &out);
  {
    const gpu::CompileScope suspended("");
    EXPECT_EQ(gpu::gpu_for({}), nullptr);
  }
  EXPECT_EQ(gpu::compile_for(""), GetParam());
  EXPECT_EQ(gpu::gpu_for({}), nullptr);
  EXPECT_EQ(out, 0);
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(gpu::cache_directory()))
    names.push_back(entry.path().filename());
  EXPECT_THAT(names, testing::UnorderedElementsAre(testing::StartsWith(concat("small-", GetParam())),
                                                   testing::StartsWith(concat("self_test-", GetParam()))));
}

INSTANTIATE_TEST_SUITE_P(Vendor, Reports, testing::Values("sm_80", "gfx942"), name_of);

}  // namespace
}  // namespace tilewright::test
