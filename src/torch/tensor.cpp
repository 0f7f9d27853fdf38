#include "torch/tensor.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/fork_safety.h"
#include "core/memory.h"

namespace tilewright::binding {
namespace {

/// PyTorch's code for each DType.
const std::array<int32_t, 13>& dtype_codes() {
  return initialize_once([] {
    return std::array{
        aoti_torch_dtype_bool(),          aoti_torch_dtype_uint8(),           aoti_torch_dtype_int8(),
        aoti_torch_dtype_int16(),         aoti_torch_dtype_int32(),           aoti_torch_dtype_int64(),
        aoti_torch_dtype_float8_e4m3fn(), aoti_torch_dtype_float8_e4m3fnuz(), aoti_torch_dtype_float8_e5m2(),
        aoti_torch_dtype_float16(),       aoti_torch_dtype_bfloat16(),        aoti_torch_dtype_float32(),
        aoti_torch_dtype_float64()};
  });
}

template <class T>
T ask(int32_t (*getter)(AtenTensorOpaque*, T*), AtenTensorOpaque* tensor) {
  T answer{};
  succeed(getter(tensor, &answer));
  return answer;
}

}  // namespace

void succeed(int32_t status) { require<std::runtime_error>(status == 0, "tilewright: a call into PyTorch failed"); }

TensorView Tensor::view(std::string_view operation, std::string_view name) const {
  AtenTensorOpaque* tensor = handle_.get();
  if (tensor == nullptr) return {};
  const auto& codes = dtype_codes();
  const auto* code = std::find(codes.begin(), codes.end(), ask(aoti_torch_get_dtype, tensor));
  require(code != codes.end(), operation, ": ", name, " has a dtype that is not supported");
  require(ask(aoti_torch_get_layout, tensor) == aoti_torch_layout_strided(), operation, ": ", name, " must be dense");

  Device device;
  if (const int32_t type = ask(aoti_torch_get_device_type, tensor); type != aoti_torch_device_type_cpu()) {
    require(type == gpu_device_type(), operation, ": ", name, " is on a device that is not supported");
    device = {DeviceType::Gpu, ask(aoti_torch_get_device_index, tensor)};
  }
  const auto rank = static_cast<size_t>(ask(aoti_torch_get_dim, tensor));
  require(rank <= kMaxRank, operation, ": ", name, " has more than ", kMaxRank, " dimensions");
  return {ask(torch_get_const_data_ptr, tensor), static_cast<DType>(code - codes.begin()),
          std::span<const int64_t>(ask(aoti_torch_get_sizes, tensor), rank),
          std::span<const int64_t>(ask(aoti_torch_get_strides, tensor), rank), device};
}

Tensor Tensor::allocate(const TensorView& layout) {
  const bool on_cpu = layout.device.type == DeviceType::Cpu;
  const size_t bytes = layout.numel() * size_of(layout.dtype);
  AtenTensorOpaque* handle = nullptr;
  const int32_t status = aoti_torch_empty_strided(
      layout.rank, layout.sizes.data(), layout.strides.data(), dtype_codes().at(static_cast<size_t>(layout.dtype)),
      on_cpu ? aoti_torch_device_type_cpu() : gpu_device_type(), layout.device.index, &handle);
  require<std::runtime_error>(status == 0, "tilewright: out of memory on ", layout.device, " for ", bytes, " bytes");
  Tensor tensor(handle);
  if (on_cpu) prefer_huge_pages(const_cast<void*>(ask(torch_get_const_data_ptr, handle)), bytes);
  return tensor;
}

Tensor Tensor::empty(std::span<const int64_t> shape, DType dtype, Device device) {
  TensorView layout(nullptr, dtype, shape, {}, device);
  // PyTorch's contiguous strides count an empty dimension as 1.
  for (int d = layout.rank - 2; d >= 0; --d)
    layout.strides[d] = layout.strides[d + 1] * std::max<int64_t>(1, shape[d + 1]);
  return allocate(layout);
}

Tensor Tensor::empty_like_rows(const TensorView& model, int64_t width) {
  const auto& strides = model.strides;
  std::array<int, 3> order = {0, 1, 2};
  if (strides[0] != 0 && strides[1] != 0 && strides[2] != 0) {
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return strides[a] != strides[b] ? strides[a] > strides[b] : a < b; });
  }
  TensorView layout = model;
  layout.sizes[3] = width;
  layout.strides[3] = 1;
  int64_t step = std::max<int64_t>(1, width);
  for (int n = 2; n >= 0; --n) {
    layout.strides[order[n]] = step;
    step *= std::max<int64_t>(1, layout.sizes[order[n]]);
  }
  return allocate(layout);
}

}  // namespace tilewright::binding
