// Defined against NVIDIA's own header, so that names, signatures and constants are checked against the real ones.
#include <cstring>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "gpu/mock/common.h"

using namespace tilewright::test::mock;

namespace {

std::array<char, 2> contexts;
std::vector<int> pushed;

CUresult status(int code) { return static_cast<CUresult>(code); }
CUresult check(bool valid) { return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <class T, class Value>
CUresult answer(T* place, Value value, int code = 0) {
  *place = (T)value;
  return status(code);
}

template <class T>
std::string list(const T* values, unsigned count) {
  std::string text;
  for (unsigned n = 0; n < count; ++n) text += " " + std::to_string(values[n]);
  return text;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, performance-no-int-to-ptr)
CUresult cuInit(unsigned flags) { return check(flags == 0); }
CUresult cuDriverGetVersion(int* version) { return answer(version, 13010); }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "mock error"); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 2); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, 10 + index); }
CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return check(std::strncpy(name, "Mock", size) != nullptr);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, state.cuda_version / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, state.cuda_version % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return answer(value, device);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return answer(value, 60000);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ++state.contexts_started;
  return answer(context, &contexts.at(device - 10));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, state.current_device < 0 ? nullptr : &contexts.at(state.current_device));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  pushed.push_back(state.current_device);
  return answer(&state.current_device, reinterpret_cast<char*>(context) - contexts.data());
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  cuCtxGetCurrent(context);
  state.current_device = pushed.at(pushed.size() - 1);
  pushed.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return answer(module, image, load_module(image)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  return answer(function, new_function(name, 48 * 1024), unsafe_call());
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction /*function*/) {
  return answer(value, 16, check(which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  reinterpret_cast<Function*>(function)->most_shared_bytes = value;
  return check(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value + 16 <= 60000);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream, void** arguments, void** extra) {
  if (y * z * threads_y * threads_z != 1 || extra != nullptr) return CUDA_ERROR_INVALID_VALUE;
  return status(launch(function, x, threads_x, shared_bytes, stream, arguments));
}

CUresult cuMemsetD8Async(CUdeviceptr /*memory*/, unsigned char value, size_t bytes, CUstream stream) {
  return status(record("fill " + std::to_string(bytes) + " with " + std::to_string(value), stream));
}

CUresult cuMemAllocAsync(CUdeviceptr* memory, size_t bytes, CUstream stream) {
  return answer(memory, new_memory(), record("allocate " + std::to_string(bytes), stream));
}

CUresult cuMemFreeAsync(CUdeviceptr /*memory*/, CUstream stream) { return status(record("free", stream)); }

CUresult cuMemHostAlloc(void** memory, size_t /*bytes*/, unsigned flags) {
  return answer(memory, new_memory(),
                flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP) ? unsafe_call() : kInvalid);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return status(create_stream(*reinterpret_cast<void**>(stream), flags == CU_STREAM_NON_BLOCKING));
}

CUresult cuStreamSynchronize(CUstream stream) { return status(unsafe_call() + record("wait", stream)); }
CUresult cuStreamDestroy(CUstream /*stream*/) { return check(--state.own_streams >= 0); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const bool was_relaxed = std::exchange(state.relaxed, *mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return answer(mode, was_relaxed ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* /*data*/,
                                const cuuint64_t* sizes, const cuuint64_t* steps, const cuuint32_t* box,
                                const cuuint32_t* every, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::string name = type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16  ? "bfloat16"
                           : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ? "float16"
                           : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? "float32"
                                                                     : "other";
  const std::string form = swizzle == CU_TENSOR_MAP_SWIZZLE_128B  ? "128"
                           : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? "64"
                                                                  : "other";
  return status(record(name + ", sizes" + list(sizes, rank) + ", steps" + list(steps, rank - 1) + ", box" +
                           list(box, rank) + ", every" + list(every, rank) + ", swizzle " + form,
                       nullptr));
}
// NOLINTEND(readability-identifier-naming, performance-no-int-to-ptr)
