// GPUs, their compilers and the kernel cache.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tilewright {

/// How products of float32 matrices are computed.
enum class Precision : uint8_t { Ieee, Tf32 };

namespace gpu {

/// Lines of "name: value" about the driver, each device, the compilers and the cache. Starts no context.
std::string describe();

/// Returns an in-order sycl::queue* on the device that an index stands for. The queue must outlive all use of it.
using SyclQueueOf = void*(int index);

/// Makes the process's GPUs SYCL devices instead of CUDA's or HIP's. Call it before any operation on a GPU.
/// `Context::stream` is then a sycl::queue* with the same context and device, or null for the one given here.
void use_sycl(SyclQueueOf* queue_of);

/// Fills the kernel cache for a GPU that need not be present, such as "sm_90" or "gfx942". Until it is called with an
/// empty name, the calling thread's operations on CPU tensors compile what that GPU would run, and then run on the CPU.
/// Returns the thread's previous architecture, or an empty string.
std::string compile_for(std::string_view architecture);

class CompileOnlyGpu;

/// Applies `compile_for` during its lifetime.
class CompileScope {
 public:
  explicit CompileScope(std::string_view architecture);
  ~CompileScope();
  CompileScope(const CompileScope&) = delete;
  CompileScope& operator=(const CompileScope&) = delete;

 private:
  CompileOnlyGpu* previous_target_;
};

}  // namespace gpu
}  // namespace tilewright
