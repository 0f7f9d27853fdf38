// The part of PyTorch's stable C ABI that the binding uses, as of PyTorch 2.10.
//
// Declaring it here lets the library build without PyTorch. A test compiles these declarations beside PyTorch's own.
#pragma once

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

struct AtenTensorOpaque;
struct StableListOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

// Functions that do not return a constant return 0 on success.
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_device_type_cuda();
int32_t aoti_torch_device_type_xpu();
int32_t aoti_torch_dtype_bool();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_float8_e4m3fn();
int32_t aoti_torch_dtype_float8_e4m3fnuz();
int32_t aoti_torch_dtype_float8_e5m2();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_layout_strided();

int32_t aoti_torch_get_dim(AtenTensorOpaque* tensor, int64_t* rank);
int32_t aoti_torch_get_sizes(AtenTensorOpaque* tensor, int64_t** sizes);
int32_t aoti_torch_get_strides(AtenTensorOpaque* tensor, int64_t** strides);
int32_t aoti_torch_get_dtype(AtenTensorOpaque* tensor, int32_t* dtype);
int32_t aoti_torch_get_layout(AtenTensorOpaque* tensor, int32_t* layout);
int32_t aoti_torch_get_device_type(AtenTensorOpaque* tensor, int32_t* type);
int32_t aoti_torch_get_device_index(AtenTensorOpaque* tensor, int32_t* index);
int32_t torch_get_const_data_ptr(AtenTensorOpaque* tensor, const void** data);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                 int32_t device_type, int32_t device_index, AtenTensorOpaque** tensor);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque* tensor);

int32_t torch_new_list_reserve_size(size_t size, StableListOpaque** list);
int32_t torch_list_size(StableListOpaque* list, size_t* size);
int32_t torch_list_get_item(StableListOpaque* list, size_t index, uint64_t* item);
int32_t torch_list_push_back(StableListOpaque* list, uint64_t item);
int32_t torch_delete_list(StableListOpaque* list);

int32_t torch_new_string_handle(const char* data, size_t length, StringOpaque** string);
int32_t torch_string_length(StringOpaque* string, size_t* length);
int32_t torch_string_c_str(StringOpaque* string, const char** data);
int32_t torch_delete_string(StringOpaque* string);

int32_t torch_get_num_threads(uint32_t* count);
int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*work)(int64_t, int64_t, void*),
                           void* context);

int32_t aoti_torch_library_init_fragment(const char* name, const char* file, uint32_t line,
                                         TorchLibraryOpaque** library);
int32_t aoti_torch_library_init_impl(const char* name, const char* key, const char* file, uint32_t line,
                                     TorchLibraryOpaque** library);
int32_t aoti_torch_library_def(TorchLibraryOpaque* library, const char* schema);
int32_t torch_library_impl(TorchLibraryOpaque* library, const char* name, void (*kernel)(uint64_t*, uint64_t, uint64_t),
                           uint64_t abi_version);
}
// NOLINTEND(readability-identifier-naming)

namespace tilewright::binding {

/// aoti_torch_get_current_cuda_stream. Only CUDA and ROCm builds have it, so it is looked up at run time.
using GetCurrentStream = int32_t(int32_t device, void** stream);

/// Tells PyTorch how this binding encodes values on the stack.
inline constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

}  // namespace tilewright::binding
