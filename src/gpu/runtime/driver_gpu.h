#pragma once

#include "gpu/runtime/driver.h"

namespace tilewright::gpu {

/// A real card.
class DriverGpu : public CompilingGpu {
 public:
  void clear(void* memory, size_t bytes, const Context& context) final;
  void* allocate(size_t bytes, const Context& context) final;
  void release(void* memory, const Context& context) noexcept final;

 protected:
  DriverGpu(const Driver& driver, const Properties& properties, unsigned host_memory_flags)
      : CompilingGpu(properties, Products::Untested), driver_(driver), host_memory_flags_(host_memory_flags) {}

  /// Makes this the thread's device while it lives.
  class Current {
   public:
    explicit Current(const DriverGpu& gpu) : gpu_(gpu), previous_(gpu.enter()) {}
    ~Current() {
      if (previous_ != kAlreadyCurrent) gpu_.leave(previous_);
    }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    const DriverGpu& gpu_;
    int previous_;
  };

  static constexpr int kAlreadyCurrent = -1;

 private:
  /// Returns what `leave` needs, or kAlreadyCurrent.
  [[nodiscard]] virtual int enter() const = 0;
  virtual void leave(int previous) const noexcept = 0;
  /// Lets a newly loaded function use all of the card's shared memory.
  virtual void allow_shared_memory(void* /*function*/) const {}

  void* load(const Kernel& kernel) final;
  void queue(const Kernel& kernel, const Launch& launch, void* stream) final;
  void run_now(const Kernel& kernel, const Launch& launch) final;
  void* allocate_on_host(size_t bytes) final;

  const Driver& driver_;
  unsigned host_memory_flags_;
};

}  // namespace tilewright::gpu
