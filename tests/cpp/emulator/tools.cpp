#include "emulator/tools.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "core/error.h"
#include "gpu/runtime/library.h"

namespace tilewright::gpu {

/// Everything under device/.
std::span<const EmbeddedFile> emulator_files();

}  // namespace tilewright::gpu

namespace tilewright::emulator {
namespace {

namespace fs = std::filesystem;

class CommandCompiler : public gpu::Compiler {
 public:
  explicit CommandCompiler(std::string program) : program_(std::move(program)) {
    const Outcome version = run_program({program_, "--version"});
    require<std::runtime_error>(version.succeeded, program_, " is not installed");
    identity_ = version.output.substr(0, version.output.find('\n'));
  }

  [[nodiscard]] std::string identity() const final { return identity_; }

  [[nodiscard]] gpu::Binary compile(const gpu::Unit& unit) const final {
    const TemporaryDirectory directory;
    const std::string root = directory.path();
    for (const auto& [path, text] : unit.includes) directory.write(path, text);
    std::vector<std::string> command = {program_, "-I" + root, "-ffile-prefix-map=" + root + "/=", "-o",
                                        root + "/code"};
    command.append_range(unit.flags);
    command.push_back(directory.write("kernel.cpp", unit.source.text));
    const Outcome outcome = run_program(command);
    return {outcome.succeeded ? read_file(root + "/code") : "", outcome.output};
  }

 private:
  std::string program_;
  std::string identity_;
};

class HostCompiler final : public CommandCompiler {
 public:
  explicit HostCompiler(bool watched) : CommandCompiler(TILEWRIGHT_HOST_COMPILER), watched_(watched) {}

  [[nodiscard]] std::span<const gpu::EmbeddedFile> own_files() const override { return gpu::emulator_files(); }

  [[nodiscard]] std::vector<std::string> flags(const gpu::Properties& /*device*/) const override {
    // The kernel brings its own handlers for the sanitizers' checks, so their libraries are not linked.
    return {"-std=c++20",
            "-Og",
            "-pipe",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-fno-exceptions",
            "-fno-rtti",
            "-fno-asynchronous-unwind-tables",
            "-fno-strict-aliasing",
            "-ffp-contract=off",
            "-fno-math-errno",
            watched_ ? "-fsanitize=alignment,thread" : "-fsanitize=alignment",
            "-Werror=return-type",
            "-Wno-unknown-pragmas",
            "-nostdinc",
            "-nostdlib",
            "-s",
            "-Wl,--no-as-needed",
            "-lm",
            "-lgcc_s"};
  }

 private:
  bool watched_;
};

class AmdClang final : public CommandCompiler {
 public:
  AmdClang() : CommandCompiler("clang++-22"), libraries_(gpu::directory_from("HIP_DEVICE_LIB_PATH", "")) {
    require<std::runtime_error>(fs::exists(libraries_ / "ocml.bc"),
                                "HIP_DEVICE_LIB_PATH names no ROCm device libraries");
  }

  [[nodiscard]] std::vector<std::string> flags(const gpu::Properties& device) const override {
    std::vector<std::string> flags = gpu::amd_flags(device);
    flags.insert(flags.end(), {"-x", "hip", "-nogpuinc", "--offload-device-only", "--no-gpu-bundle-output",
                               "--rocm-device-lib-path=" + libraries_.native()});
    return flags;
  }

 private:
  fs::path libraries_;
};

}  // namespace

TemporaryDirectory::TemporaryDirectory() {
  std::string name = fs::temp_directory_path() / "tilewright-XXXXXX";
  require<std::runtime_error>(mkdtemp(name.data()) != nullptr, "cannot create ", name);
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TemporaryDirectory::write(std::string_view name, std::string_view contents) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

std::string read_file(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(contents).str();
}

Outcome run_program(const std::vector<std::string>& command) {
  const TemporaryDirectory directory;
  const fs::path output = directory.path() / "output";
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  int status = -1;
  if (posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ) == 0) {
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  }
  posix_spawn_file_actions_destroy(&actions);
  return {status == 0, read_file(output)};
}

const gpu::Compiler& host_compiler(bool watched) {
  static const HostCompiler plain(false), watching(true);
  return watched ? watching : plain;
}

const gpu::Compiler& clang_for_amd() {
  static const AmdClang compiler;
  return compiler;
}

}  // namespace tilewright::emulator
