#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/fork_safety.h"
#include "gpu/runtime/compiler.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

struct Kernel {
  std::string entry;
  Binary binary;  ///< A driver may refer to it for as long as it is loaded.
  void* function = nullptr;
};

/// What real and stand-in GPUs share: the cache in memory, the self-test and the checks of a launch.
class CompilingGpu : public Gpu {
 public:
  [[nodiscard]] const Properties& properties() const final { return properties_; }
  bool has_fp8_products() final;
  const Kernel& kernel(const KernelSource& source) final;
  void launch(const Kernel& kernel, const Launch& launch, const Context& context) final;
  volatile int32_t* fault_words() final;
  /// Checks the request. The map is empty unless `encode_tensor_map` fills it.
  TensorMap tensor_map(const TensorView& tensor, std::span<const int> box, int swizzle_bytes) final;

 protected:
  enum class Products : uint8_t { Untested, Matrix, MatrixButFp8, Plain };

  CompilingGpu(Properties properties, Products products) : properties_(std::move(properties)), products_(products) {}

  static KernelSource self_test_source();

  [[nodiscard]] virtual const Compiler& compiler() const { return vendor_compiler(properties_.dialect); }
  /// Returns what `queue` finds in `kernel.function`.
  virtual void* load(const Kernel& kernel) = 0;
  virtual void queue(const Kernel& kernel, const Launch& launch, void* stream) = 0;
  /// For a GPU that needs more of the context than its stream.
  virtual void submit(const Kernel& kernel, const Launch& launch, const Context& context) {
    queue(kernel, launch, context.stream);
  }
  /// Returns once the kernel is done, and disturbs no stream of the caller's.
  virtual void run_now(const Kernel& kernel, const Launch& launch) { queue(kernel, launch, nullptr); }
  /// Memory that both the host and kernels can use. It is never freed.
  virtual void* allocate_on_host(size_t bytes) = 0;
  virtual void encode_tensor_map(TensorMap& /*map*/, const TensorView& /*tensor*/, std::span<const int> /*box*/,
                                 int /*swizzle_bytes*/) {}

 private:
  struct Slot {
    ForkSafeMutex building;
    std::unique_ptr<Kernel> kernel;
  };

  std::unique_ptr<Kernel> make_kernel(const KernelSource& source, bool plain_products);
  /// Warns of what failed.
  Products run_self_test();
  Products tested_products();
  volatile int32_t* zeroed_words();

  Properties properties_;

  ForkSafeMutex slots_mutex_;
  std::unordered_map<std::string, Slot> slots_;

  ForkSafeMutex products_mutex_;
  Products products_;
  std::unique_ptr<Kernel> self_test_;

  ForkSafeMutex faults_mutex_;
  volatile int32_t* fault_words_ = nullptr;
};

}  // namespace tilewright::gpu
