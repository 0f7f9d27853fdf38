#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "emulator/tools.h"
#include "gpu/runtime/architecture.h"
#include "gpu/support.h"

namespace tilewright::test {
namespace {

namespace fs = std::filesystem;

/// Its code is large, so that writing it takes a while.
struct CountingCompiler final : gpu::Compiler {
  [[nodiscard]] std::string identity() const override { return version; }
  [[nodiscard]] std::vector<std::string> flags(const gpu::Properties& /*device*/) const override { return {flag}; }
  [[nodiscard]] std::span<const gpu::EmbeddedFile> own_files() const override { return files; }
  [[nodiscard]] gpu::Binary compile(const gpu::Unit& unit) const override {
    ++compiles;
    return {unit.source.text.empty() ? "" : code, "the log"};
  }

  std::string version = "1";
  std::string flag = "-O1";
  std::vector<gpu::EmbeddedFile> files = {{"a.h", "#include \"b.h\""}, {"b.h", "#include \"a.h\""}, {"unused.h", ""}};
  std::string code = concat(std::string(1 << 18, '\0'), "\n \xFF");
  mutable int compiles = 0;
};

class KernelCache : public testing::Test {
 protected:
  /// Returns whether it had to compile.
  bool build() {
    const int before = compiler.compiles;
    const gpu::Binary binary = gpu::build(compiler, gpu::properties_of(architecture), source, plain);
    EXPECT_TRUE(binary.code == compiler.code);
    EXPECT_EQ(binary.log, "the log");
    return compiler.compiles > before;
  }

  static std::vector<fs::path> entries() { return {fs::directory_iterator(gpu::cache_directory()), {}}; }

  /// Expects `work` to pass in each of `count` processes that run at once.
  static void in_children(int count, const std::function<void()>& work) {
    std::vector<pid_t> children(count);
    for (pid_t& child : children) {
      child = fork();
      if (child != 0) continue;
      work();
      _exit(HasFailure() ? 1 : 0);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

  emulator::TemporaryDirectory directory;
  Setting setting{"TILEWRIGHT_CACHE", directory.path().c_str()};
  CountingCompiler compiler;
  gpu::KernelSource source{"#include \"a.h\"", "entry"};
  std::string architecture = "sm_80";
  bool plain = false;
};

TEST_F(KernelCache, IsKeyedOnAllThatTheCompilerReads) {
  const std::vector<std::function<void()>> changes = {[] {},
                                                      [&] { source.text += " "; },
                                                      [&] { compiler.files[1].text = "int x;"; },
                                                      [&] { compiler.version = "2"; },
                                                      [&] { compiler.flag = "-O2"; },
                                                      [&] { architecture = "sm_89"; },
                                                      [&] { plain = true; }};
  for (const auto& change : changes) {
    change();
    EXPECT_TRUE(build());
    EXPECT_FALSE(build());
  }
  compiler.files[2].text = "int y;";
  EXPECT_FALSE(build());
  EXPECT_EQ(entries().size(), changes.size());
}

TEST_F(KernelCache, RebuildsADamagedEntry) {
  build();
  const fs::path entry = entries().at(0);
  const std::string whole = emulator::read_file(entry);
  std::vector<std::string> damaged = {"", whole.substr(0, 20), whole.substr(0, 1000), whole + "x",
                                      "0 99999999999999999999\n"};
  for (const size_t at : {size_t{0}, size_t{35}, whole.size() / 2, whole.size() - 1})
    damaged.emplace_back(whole)[at] ^= 1;
  for (const std::string& contents : damaged) {
    std::ofstream(entry, std::ios::binary) << contents;
    EXPECT_TRUE(build());
    EXPECT_FALSE(build());
  }
}

TEST_F(KernelCache, KeepsNoFailure) {
  source.text = "";
  EXPECT_THAT(error_of([&] { build(); }), testing::EndsWith("could not compile entry for sm_80:\nthe log"));
  EXPECT_FALSE(fs::exists(gpu::cache_directory()));
}

TEST_F(KernelCache, ProcessesNeverSeePartOfAnEntry) {
  in_children(8, [&] {
    build();
    for (int round = 0; round < 10; ++round) {
      gpu::write_cached("shared", {compiler.code, ""});
      EXPECT_TRUE(gpu::read_cached("shared"));
    }
  });
  EXPECT_FALSE(build());
  EXPECT_EQ(entries().size(), 2);
}

TEST_F(KernelCache, AReadOnlyDirectoryStillServes) {
  build();
  constexpr auto kReadOnly = static_cast<fs::perms>(0555);
  for (const fs::path& path : {directory.path(), gpu::cache_directory(), entries().at(0)})
    fs::permissions(path, kReadOnly);
  in_children(1, [&] {
    // Permissions do not bind root.
    constexpr uid_t kNobody = 65534;
    ASSERT_TRUE(geteuid() != 0 || setuid(kNobody) == 0);
    EXPECT_FALSE(build());
    plain = true;
    EXPECT_TRUE(build());
    EXPECT_TRUE(build());
  });
  for (const fs::path& path : {directory.path(), gpu::cache_directory()}) fs::permissions(path, fs::perms::owner_all);
}

TEST_F(KernelCache, AWriteThatRunsOutOfRoomLeavesNothing) {
  in_children(1, [&] {
    const rlimit limit{4096, 4096};
    std::signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_TRUE(build());
  });
  EXPECT_THAT(entries(), testing::IsEmpty());
}

TEST_F(KernelCache, FollowsTheEnvironment) {
  const Setting home("HOME", "/home/user");
  const Setting common("XDG_CACHE_HOME", "/caches");
  EXPECT_EQ(gpu::cache_directory(), directory.path() / "kernels");
  const Setting no_own("TILEWRIGHT_CACHE", "");
  EXPECT_EQ(gpu::cache_directory(), "/caches/tilewright/kernels");
  const Setting no_common("XDG_CACHE_HOME", nullptr);
  EXPECT_EQ(gpu::cache_directory(), "/home/user/.cache/tilewright/kernels");
  const Setting no_home("HOME", nullptr);
  EXPECT_TRUE(build());
  EXPECT_TRUE(build());
}

TEST_F(KernelCache, ThreadsShareOneLoadedKernel) {
  std::array<const gpu::Kernel*, 4> kernels{};
  {
    std::array<std::jthread, 4> threads;
    for (int n = 0; n < 4; ++n) {
      threads[n] =
          std::jthread([&, n] { kernels[n] = &emulator::test_gpu("sm_80").kernel(small_kernel("*out = 4;")); });
    }
  }
  EXPECT_THAT(kernels, testing::Each(kernels[0]));
  EXPECT_EQ(entries().size(), 1);
}

}  // namespace
}  // namespace tilewright::test
