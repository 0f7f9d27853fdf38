#include "gpu/runtime/driver_gpu.h"

namespace tilewright::gpu {
namespace {

constexpr int kRelaxedCapture = 2;
constexpr unsigned kNonBlockingStream = 1;

/// While a graph is being captured, the driver refuses calls that allocate or wait, and spoils the capture, unless the
/// thread has said that they have nothing to do with it.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Driver& driver) : driver_(driver) { driver_.exchange_capture_mode(&mode_); }
  ~OutsideCapture() { driver_.exchange_capture_mode.attempt(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  const Driver& driver_;
  int mode_ = kRelaxedCapture;
};

}  // namespace

void* DriverGpu::load(const Kernel& kernel) {
  const Current current(*this);
  const OutsideCapture outside(driver_);
  void* module = nullptr;
  void* function = nullptr;
  driver_.load_module(&module, kernel.binary.code.data());
  driver_.get_function(&function, module, kernel.entry.c_str());
  allow_shared_memory(function);
  return function;
}

void DriverGpu::queue(const Kernel& kernel, const Launch& launch, void* stream) {
  const Current current(*this);
  void* argument = const_cast<void*>(launch.argument);
  try {
    driver_.launch(kernel.function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, &argument,
                   nullptr);
  } catch (const std::runtime_error& error) {
    fail<std::runtime_error>(error.what(), " (", kernel.entry, ": ", launch.blocks, " blocks of ", launch.threads,
                             " threads and ", launch.shared_bytes, " bytes of shared memory)");
  }
}

void DriverGpu::run_now(const Kernel& kernel, const Launch& launch) {
  const Current current(*this);
  const OutsideCapture outside(driver_);
  void* stream = nullptr;
  driver_.create_stream(&stream, kNonBlockingStream);
  const auto destroy = [this](void* handle) { driver_.destroy_stream.attempt(handle); };
  const std::unique_ptr<void, decltype(destroy)> owner(stream, destroy);
  queue(kernel, launch, stream);
  driver_.wait_for_stream(stream);
}

void* DriverGpu::allocate_on_host(size_t bytes) {
  const Current current(*this);
  const OutsideCapture outside(driver_);
  void* memory = nullptr;
  driver_.allocate_on_host(&memory, bytes, host_memory_flags_);
  return memory;
}

void DriverGpu::clear(void* memory, size_t bytes, const Context& context) {
  if (bytes == 0) return;
  const Current current(*this);
  driver_.fill(memory, 0, bytes, context.stream);
}

void* DriverGpu::allocate(size_t bytes, const Context& context) {
  const Current current(*this);
  void* memory = nullptr;
  driver_.allocate(&memory, bytes, context.stream);
  return memory;
}

void DriverGpu::release(void* memory, const Context& context) noexcept {
  try {
    const Current current(*this);
    driver_.release(memory, context.stream);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Only a broken context refuses, and its next call says so.
  }
}

}  // namespace tilewright::gpu
