// NVRTC and hipRTC, whose interfaces differ only in their names.
#include <algorithm>
#include <memory>
#include <set>

#include "core/error.h"
#include "core/fork_safety.h"
#include "gpu/runtime/architecture.h"
#include "gpu/runtime/compiler.h"
#include "gpu/runtime/library.h"
#include "gpu/runtime/sycl.h"

namespace tilewright::gpu {
namespace {

namespace fs = std::filesystem;

/// A directory relative to that of a loaded library, or an empty path if it is not loaded.
fs::path beside(std::string_view stem, std::string_view relative) {
  const fs::path library = loaded_library(stem);
  return library.empty() ? library : fs::absolute(library).parent_path() / relative;
}

class RuntimeCompiler : public Compiler {
 public:
  [[nodiscard]] std::string identity() const override { return identity_; }

  [[nodiscard]] Binary compile(const Unit& unit) const override {
    auto [paths, texts, flags] = UnitPointers(unit);
    const std::string name = unit.source.entry + ".cu";
    void* program = nullptr;
    const int status = call("CreateProgram", &program, unit.source.text.c_str(), name.c_str(),
                            static_cast<int>(paths.size()), texts.data(), paths.data());
    if (status != 0) return {.log = concat(prefix_, "CreateProgram returned ", status)};
    const auto destroy = [this](void** handle) { call("DestroyProgram", handle); };
    const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);

    const bool compiled = call("CompileProgram", program, static_cast<int>(flags.size()), flags.data()) == 0;
    Binary binary{.log = output(program, "ProgramLog").c_str()};  // NOLINT(readability-redundant-string-cstr)
    if (compiled) collect(program, binary);
    return binary;
  }

 protected:
  RuntimeCompiler(std::string_view name, std::string prefix, const std::vector<fs::path>& places,
                  std::string_view advice)
      : prefix_(std::move(prefix)), library_(concat("lib", prefix_, ".so"), places) {
    require<std::runtime_error>(static_cast<bool>(library_), "tilewright: GPU kernels need ", name, " (lib", prefix_,
                                ".so), which was not found. ", advice, library_.complaint());
    int minor = 0;
    call("Version", &major_, &minor);
    // The reported version leaves out the patch level, and hipRTC's never changes.
    std::error_code ignored;
    identity_ = concat(name, " ", major_, ".", minor, " (", library_.path().filename().native(), ", ",
                       fs::file_size(library_.path(), ignored), " bytes)");
  }

  template <class... Arguments>
  int call(std::string_view name, Arguments... arguments) const {
    auto* function = library_.find<int(Arguments...)>(concat(prefix_, name));
    require<std::runtime_error>(function != nullptr, "tilewright: ", library_.path().native(), " lacks ", prefix_,
                                name);
    return function(arguments...);
  }

  [[nodiscard]] std::string output(void* program, std::string_view what) const {
    size_t size = 0;
    if (call(concat("Get", what, "Size"), program, &size) != 0 || size == 0) return {};
    std::string bytes(size, '\0');
    return call(concat("Get", what), program, bytes.data()) == 0 ? bytes : std::string();
  }

  /// Opens a library that the compiler asks for by name, which the loader may not find where a wheel has put it.
  [[nodiscard]] Library companion(std::string_view stem) const { return {stem, {library_.path().parent_path()}}; }
  [[nodiscard]] int major_version() const { return major_; }

 private:
  virtual void collect(void* program, Binary& binary) const = 0;

  std::string prefix_;
  Library library_;
  int major_ = 0;
  std::string identity_;
};

class Nvrtc final : public RuntimeCompiler {
 public:
  Nvrtc()
      : RuntimeCompiler(
            "NVRTC", "nvrtc",
            {beside("libtorch_cpu.so", "../../nvidia/cu13/lib"),
             beside("libtorch_cpu.so", "../../nvidia/cuda_nvrtc/lib"), beside("libtorch_cpu.so", "."),
             directory_from("CUDA_HOME", "lib64"), directory_from("CUDA_HOME", "lib"), "libnvrtc.so.13",
             "libnvrtc.so.12", "/usr/local/cuda/lib64"},
            "Install a CUDA build of PyTorch, or set CUDA_HOME to a CUDA toolkit of version 12.1 or later."),
        builtins_(companion("libnvrtc-builtins.so")) {
    int count = 0;
    call("GetNumSupportedArchs", &count);
    versions_.resize(count);
    call("GetSupportedArchs", versions_.data());
  }

  [[nodiscard]] std::vector<std::string> flags(const Properties& device) const override {
    const int version = select_nvidia_target(device.version, versions_);
    require<std::runtime_error>(std::ranges::contains(versions_, version), "tilewright: ", identity(),
                                " is too old for ", device.architecture, ". Install a PyTorch built for a later CUDA");
    std::vector<std::string> flags = {concat("-arch=sm_", version, version == 90 ? "a" : ""), "-std=c++20",
                                      "-default-device", "--fmad=false", "--ptxas-options=-v"};
    // Its own cache would start the driver, and lose the log.
    if (major_version() >= 13) flags.emplace_back("--no-cache");
    return flags;
  }

 private:
  /// Adds the matrix instructions to the log, since a cubin cannot be read without the toolkit.
  void collect(void* program, Binary& binary) const override {
    binary.code = output(program, "CUBIN");
    const std::string ptx = output(program, "PTX");
    std::set<std::string> used;
    for (const std::string_view start : {"mma.sync.", "wgmma.mma_async."}) {
      for (size_t at = ptx.find(start); at != std::string::npos; at = ptx.find(start, at + 1)) {
        used.insert(ptx.substr(at, ptx.find_first_of(" \t\n", at) - at));
      }
    }
    for (const std::string& instruction : used) binary.log += concat("uses ", instruction, "\n");
  }

  Library builtins_;
  std::vector<int> versions_;
};

class Hiprtc final : public RuntimeCompiler {
 public:
  Hiprtc()
      : RuntimeCompiler("hipRTC", "hiprtc",
                        {beside("libamdhip64.so", "."), beside("libtorch_cpu.so", "."),
                         beside("libtorch_cpu.so", "../../_rocm_sdk_core/lib"), directory_from("ROCM_PATH", "lib"),
                         "libhiprtc.so.7", "libhiprtc.so.6", "/opt/rocm/lib"},
                        "Install a ROCm build of PyTorch, or set ROCM_PATH to a ROCm of version 6.3 or later."),
        code_manager_(companion("libamd_comgr.so")) {}

  [[nodiscard]] std::vector<std::string> flags(const Properties& device) const override {
    // It crashes on an architecture that it does not know.
    require<std::runtime_error>(knows(device.architecture), "tilewright: ", identity(), " is too old for ",
                                device.architecture, ". Install a PyTorch built for a later ROCm");
    return amd_flags(device);
  }

 private:
  [[nodiscard]] bool knows(std::string_view architecture) const {
    auto* count_targets = code_manager_.find<int(size_t*)>("amd_comgr_get_isa_count");
    auto* name_target = code_manager_.find<int(size_t, const char**)>("amd_comgr_get_isa_name");
    size_t count = 0;
    if (count_targets == nullptr || name_target == nullptr || count_targets(&count) != 0) return true;
    for (size_t n = 0; n < count; ++n) {
      const char* name = "";
      if (name_target(n, &name) == 0 && std::string_view(name).ends_with(architecture)) return true;
    }
    return false;
  }

  void collect(void* program, Binary& binary) const override { binary.code = output(program, "Code"); }

  Library code_manager_;
};

}  // namespace

const Compiler& vendor_compiler(Dialect dialect) {
  if (dialect == Dialect::Nvidia) return initialize_once([] { return Nvrtc(); });
  if (dialect == Dialect::Intel) return initialize_once([] { return SyclCompiler(open_default_sycl_queue()); });
  return initialize_once([] { return Hiprtc(); });
}

}  // namespace tilewright::gpu
