// GPUs that take CPU tensors: one that only compiles, and the emulator of the tests.
#pragma once

#include "core/memory.h"
#include "gpu/runtime/compiling_gpu.h"

namespace tilewright::gpu {

/// Makes `gpu_for` return this for the CPU, until it is called with null.
void stand_in_for_cpu(Gpu* gpu);

/// Its device memory is host memory.
class StandInGpu : public CompilingGpu {
 public:
  void clear(void* memory, size_t bytes, const Context& context) override;
  /// Filled with NaN.
  void* allocate(size_t bytes, const Context& context) final;
  void release(void* memory, const Context& context) noexcept final;

 protected:
  using CompilingGpu::CompilingGpu;

 private:
  void* allocate_on_host(size_t bytes) final;

  ForkSafeMutex host_mutex_;
  std::vector<Buffer> host_memory_;
};

/// Builds each kernel as the real card would, runs none, and writes no tensor.
class CompileOnlyGpu : public StandInGpu {
 public:
  explicit CompileOnlyGpu(const Properties& device) : StandInGpu(device, Products::Matrix) {}

  /// Builds the self-test, if the real card would run it.
  void build_self_test();
  void clear(void* /*memory*/, size_t /*bytes*/, const Context& /*context*/) final {}

 private:
  void* load(const Kernel& /*kernel*/) final { return nullptr; }
  void queue(const Kernel& /*kernel*/, const Launch& /*launch*/, void* /*stream*/) override {}
};

}  // namespace tilewright::gpu
