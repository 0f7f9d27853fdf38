#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <string>

#include "core/error.h"
#include "emulator/emulator.h"
#include "gpu/runtime/embedded.h"

namespace tilewright::gpu {

/// Everything under kernels/.
std::span<const EmbeddedFile> test_files();

}  // namespace tilewright::gpu

/// Skips a test that lacks a tool. CI installs them all, so there it fails instead.
#define SKIP_FOR_LACK_OF(reason)                                             \
  do {                                                                       \
    const char* ci = std::getenv("CI");                                      \
    if (ci != nullptr && std::string_view(ci) == "true") FAIL() << (reason); \
    GTEST_SKIP() << (reason);                                                \
  } while (false)

namespace tilewright::test {

/// One of each layout.
inline constexpr std::array kEmulated = {"sm_80", "gfx90a", "gfx942", "gfx1100", "gfx1201", "xe2"};

/// SYCL's CPU device at each size of wave, or none unless TILEWRIGHT_SYCL_ROOT is set.
std::vector<const char*> sycl_gpus();

/// The kernel of this name under kernels/, with `type` as its T.
gpu::KernelSource test_kernel(std::string_view name, std::string_view type = "float");

/// A kernel of up to 64 threads with this body, and an argument `int32_t* out`.
gpu::KernelSource small_kernel(std::string_view body);

template <class Argument>
void run(gpu::Gpu& gpu, const gpu::KernelSource& source, int blocks, int threads, int shared_bytes,
         const Argument& argument) {
  gpu.launch(gpu.kernel(source), {blocks, threads, shared_bytes, static_cast<const void*>(&argument), sizeof(argument)},
             {});  // NOLINT(bugprone-sizeof-expression)
}

/// The message of what `action` throws, or an empty string.
template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

/// Turns a parameter into a name that GoogleTest allows.
std::string name_of(const testing::TestParamInfo<const char*>& info);

/// Sets an environment variable while it lives. Null unsets it.
class Setting {
 public:
  Setting(const char* name, const char* value);
  ~Setting();
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

}  // namespace tilewright::test
