#include <array>
#include <cstring>

#include "core/error.h"
#include "core/fork_safety.h"
#include "core/system.h"
#include "gpu/runtime/library.h"
#include "tilewright/gpu.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

// GNU OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
void note_fork() { forked = true; }
[[maybe_unused]] const bool watches_forks = (system::register_fork_handlers(nullptr, nullptr, note_fork), true);

class TorchThreads final : public ThreadPool {
 public:
  [[nodiscard]] int size() const override {
    uint32_t count = 1;
    if (!forked) succeed(torch_get_num_threads(&count));
    return static_cast<int>(count);
  }

  void run(int count, const std::function<void()>& work) override {
    const auto run_range = [](int64_t begin, int64_t end, void* function) {
      for (; begin < end; ++begin) (*static_cast<const std::function<void()>*>(function))();
    };
    succeed(torch_parallel_for(0, count, 1, run_range, const_cast<std::function<void()>*>(&work)));
  }
};

constinit TorchThreads torch_threads;

/// A build of PyTorch serves one vendor's GPUs.
bool is_xpu_build() {
  return initialize_once([] { return !gpu::loaded_library("libtorch_xpu.so").empty(); });
}

void* current_stream(int device) {
  const auto getter = initialize_once([] {
    const char* name = is_xpu_build() ? "aoti_torch_get_current_xpu_stream" : "aoti_torch_get_current_cuda_stream";
    for (const char* library : {"libtorch_cuda.so", "libtorch_hip.so", "libtorch_xpu.so"}) {
      if (auto* function = gpu::Library(library, {}).find<GetCurrentStream>(name)) return function;
    }
    fail<std::runtime_error>("tilewright: this PyTorch has loaded no library for CUDA, HIP or XPU");
  });
  void* stream = nullptr;
  succeed(getter(device, &stream));
  return stream;
}

// This opens nothing yet. A failure here could only be a lack of memory.
[[maybe_unused]] const bool uses_sycl =  // NOLINT(bugprone-throwing-static-initialization)
    is_xpu_build() && (gpu::use_sycl(current_stream), true);

}  // namespace

int32_t gpu_device_type() { return is_xpu_build() ? aoti_torch_device_type_xpu() : aoti_torch_device_type_cuda(); }

Context torch_context() { return {.threads = &torch_threads}; }

Context CallContext::get() {
  Context context = torch_context();
  if (device_.type == DeviceType::Gpu) context.stream = current_stream(device_.index);
  context.workspace = this;
  return context;
}

void* CallContext::allocate(size_t bytes) {
  const std::array shape = {static_cast<int64_t>(bytes)};
  void* memory = workspaces_.emplace_back(Tensor::empty(shape, DType::UInt8, device_)).view().data;
  // Only a stand-in for a GPU asks on the CPU. NaN shows a kernel that reads what it never wrote.
  if (device_.type == DeviceType::Cpu && bytes > 0) std::memset(memory, 0xFF, bytes);
  return memory;
}

}  // namespace tilewright::binding
