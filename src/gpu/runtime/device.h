// One GPU, whoever made it. Launch planning sees nothing else of a driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright::gpu {

enum class Dialect : uint8_t { Nvidia, Cdna, Rdna, Intel };

struct Properties {
  std::string name;
  std::string architecture;  ///< "sm_90", "gfx942", "xe2"
  Dialect dialect;
  int wave_size;
  int processors;
  int shared_bytes;  ///< The most that one block may use.
  int version;       ///< The architecture as a number: 90, 0x942. Kernels see it as TW_ARCHITECTURE.
  bool has_tf32;
  bool runs_hopper_kernels;  ///< wgmma and tensor maps
  std::optional<DType> fp8;  ///< The flavour of e4m3 that the dialect's tile products take, if any.
};

struct KernelSource {
  std::string text;   ///< May include the embedded files of src/gpu/kernels by their paths there.
  std::string entry;  ///< The name of its one kernel.
};

/// Loaded code. It stays valid for the life of the process.
struct Kernel;

struct Launch {
  int64_t blocks;  ///< Along one dimension. None launches nothing.
  int threads;
  int shared_bytes;
  const void* argument;  ///< Every kernel takes one struct by value.
  size_t argument_bytes;
};

/// What NVIDIA's tensor memory accelerator needs to know of a tensor. Kernels take it as part of their argument.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

/// Whether it has 1 to 5 dimensions, none empty or broadcast, and contiguous rows that are aligned to 16 bytes.
bool fits_tensor_map(const TensorView& tensor);

class Gpu {
 public:
  virtual ~Gpu() = default;
  [[nodiscard]] virtual const Properties& properties() const = 0;
  /// Whether kernels may use dialect/fp8_product.h: the card and its compiler have it, and it passed the self-test.
  virtual bool has_fp8_products() = 0;
  /// From memory, from the disk cache or from the compiler. A failed compile throws, with the compiler's log.
  virtual const Kernel& kernel(const KernelSource& source) = 0;
  /// On the context's stream, with no host wait. Whichever device is current stays so.
  virtual void launch(const Kernel& kernel, const Launch& launch, const Context& context) = 0;
  virtual void clear(void* memory, size_t bytes, const Context& context) = 0;
  /// 32 zeroed words of host memory that kernels can write, at the same address, to report a bad index.
  virtual volatile int32_t* fault_words() = 0;

  /// For copies of `box` elements, which are given in the tensor's order; a kernel's coordinates are in the reverse
  /// order. Elements out of range load as zero. `swizzle_bytes` is 0, 32, 64 or 128.
  virtual TensorMap tensor_map(const TensorView& tensor, std::span<const int> box, int swizzle_bytes) = 0;

  /// In the order of the context's stream. Planning uses a Scratch instead.
  virtual void* allocate(size_t bytes, const Context& context) = 0;
  virtual void release(void* memory, const Context& context) noexcept = 0;
};

/// The GPU that `compile_for` selected in the calling thread, or null.
Gpu* get_compile_target();

/// Opens the driver at first use. For the CPU it returns the compile target, a test's emulated GPU, or null.
Gpu* gpu_for(Device device);

/// Device memory for the work that is queued while this lives: the caller's workspace, or else the driver's pool.
class Scratch {
 public:
  Scratch(Gpu& gpu, const Context& context) : gpu_(gpu), context_(context) {}
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// Uninitialised, and aligned to 64 bytes or more. Null for a count of 0.
  template <class T = char>
  T* allocate(int64_t count) {
    return static_cast<T*>(take(static_cast<size_t>(count) * sizeof(T)));
  }

 private:
  void* take(size_t bytes);

  Gpu& gpu_;
  Context context_;
  std::vector<void*> owned_;
};

}  // namespace tilewright::gpu
