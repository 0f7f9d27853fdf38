// The CUDA driver. The numbers are those of cuda.h.
#include <array>
#include <bit>

#include "gpu/runtime/driver_gpu.h"

namespace tilewright::gpu {
namespace {

constexpr int kProcessorCount = 16, kMajorVersion = 75, kMinorVersion = 76, kMostSharedBytes = 97;
constexpr int kStaticSharedBytes = 1, kMostDynamicSharedBytes = 8;
constexpr unsigned kPortableAndMapped = 3;
constexpr int kNoInterleave = 0, kPromote128Bytes = 2, kFillWithZero = 0;

int tensor_map_type(DType dtype) {
  switch (dtype) {
    case DType::Int16: return 1;
    case DType::Int32: return 3;
    case DType::Int64: return 5;
    case DType::Float16: return 6;
    case DType::Float32: return 7;
    case DType::Float64: return 8;
    case DType::BFloat16: return 9;
    default: return 0;
  }
}

class Cuda final : public Driver {
 public:
  explicit Cuda(Library library) : Driver(std::move(library), true) {}

  [[nodiscard]] std::string name() const override {
    return concat("CUDA ", version() / 1000, ".", version() % 1000 / 10);
  }

  [[nodiscard]] Properties properties(int index) const override {
    return describe_card(index, concat("sm_", attribute(index, kMajorVersion), attribute(index, kMinorVersion)),
                         kProcessorCount, kMostSharedBytes);
  }

  [[nodiscard]] std::unique_ptr<Gpu> open(int index) const override;

  Call<void**, int> retain_primary_context{this, "cuDevicePrimaryCtxRetain"};
  Call<void**> get_context{this, "cuCtxGetCurrent"};
  Call<void*> push_context{this, "cuCtxPushCurrent_v2"};
  Call<void**> pop_context{this, "cuCtxPopCurrent_v2"};
  Call<int*, int, void*> get_function_attribute{this, "cuFuncGetAttribute"};
  Call<void*, int, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Call<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, int, int,
       int>
      encode_tensor_map{this, "cuTensorMapEncodeTiled"};

 private:
  [[nodiscard]] std::string explain(int status) const override {
    const char* text = nullptr;
    get_error_text_.attempt(status, &text);
    return concat(text != nullptr ? text : "unknown error", " (CUDA error ", status, ")");
  }

  Call<int, const char**> get_error_text_{this, "cuGetErrorString"};
};

/// It works in the primary context, which is the CUDA runtime's and so PyTorch's.
class CudaGpu final : public DriverGpu {
 public:
  CudaGpu(const Cuda& cuda, int index) : DriverGpu(cuda, cuda.properties(index), kPortableAndMapped), cuda_(cuda) {
    cuda_.retain_primary_context(&context_, cuda_.device(index));
  }

 private:
  // A thread that has not yet called the CUDA runtime has no context at all.
  [[nodiscard]] int enter() const override {
    void* current = nullptr;
    cuda_.get_context(&current);
    if (current == context_) return kAlreadyCurrent;
    cuda_.push_context(context_);
    return 0;
  }

  void leave(int /*previous*/) const noexcept override {
    void* popped = nullptr;
    cuda_.pop_context.attempt(&popped);
  }

  void allow_shared_memory(void* function) const override {
    int static_bytes = 0;
    cuda_.get_function_attribute(&static_bytes, kStaticSharedBytes, function);
    cuda_.set_function_attribute(function, kMostDynamicSharedBytes, properties().shared_bytes - static_bytes);
  }

  void encode_tensor_map(TensorMap& map, const TensorView& tensor, std::span<const int> box,
                         int swizzle_bytes) override {
    // The driver counts dimensions from the innermost, and takes no step for that one.
    std::array<uint64_t, 5> sizes{}, steps{};
    std::array<uint32_t, 5> box_sizes{};
    constexpr std::array<uint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
    for (int n = 0; n < tensor.rank; ++n) {
      const int d = tensor.rank - 1 - n;
      sizes[n] = tensor.sizes[d];
      box_sizes[n] = box[d];
      // The stride of a dimension of size 1 may be anything, but the driver checks it.
      steps[n] = n == 0 || sizes[n] > 1 ? tensor.strides[d] * size_of(tensor.dtype)
                                        : (sizes[0] * size_of(tensor.dtype) + 15) / 16 * 16;
    }
    const Current current(*this);
    cuda_.encode_tensor_map(&map, tensor_map_type(tensor.dtype), tensor.rank, tensor.data, sizes.data(),
                            steps.data() + 1, box_sizes.data(), kEveryElement.data(), kNoInterleave,
                            static_cast<int>(std::bit_width(static_cast<unsigned>(swizzle_bytes / 32))),
                            kPromote128Bytes, kFillWithZero);
  }

  const Cuda& cuda_;
  void* context_ = nullptr;
};

std::unique_ptr<Gpu> Cuda::open(int index) const { return std::make_unique<CudaGpu>(*this, index); }

}  // namespace

Library cuda_library() { return {"libcuda.so.1", {"libcuda.so.1"}}; }

std::unique_ptr<Driver> cuda_driver(Library library) { return std::make_unique<Cuda>(std::move(library)); }

}  // namespace tilewright::gpu
