#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "tilewright/tensor.h"
#include "torch/abi.h"

namespace tilewright::binding {

/// Throws unless an ABI call succeeded.
void succeed(int32_t status);

/// PyTorch's code for the GPUs of this build: CUDA, which stands for ROCm too, or XPU.
int32_t gpu_device_type();

/// A reference to a PyTorch tensor, or none.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorOpaque* owned) : handle_(owned) {}

  /// Uninitialised and contiguous.
  static Tensor empty(std::span<const int64_t> shape, DType dtype, Device device);
  /// The same with the shape of `model` but for the last size, and its other dimensions in the order they have there.
  static Tensor empty_like_rows(const TensorView& model, int64_t width);
  /// Uninitialised, with these sizes and dense strides.
  static Tensor allocate(const TensorView& layout);

  /// An absent view if there is no tensor. Throws, naming the argument, for a tensor that no kernel takes.
  [[nodiscard]] TensorView view(std::string_view operation, std::string_view name) const;
  /// Of a tensor that `empty` made.
  [[nodiscard]] TensorView view() const { return view("", ""); }

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorOpaque* release() { return handle_.release(); }

 private:
  struct Release {
    void operator()(AtenTensorOpaque* handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  std::unique_ptr<AtenTensorOpaque, Release> handle_;
};

}  // namespace tilewright::binding
