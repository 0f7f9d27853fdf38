#include <cstring>

#include "gpu/mock/common.h"

using namespace tilewright::test::mock;

namespace {

template <class T, class Value>
int answer(T* place, Value value, int code = 0) {
  *place = value;
  return code;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

tilewright::test::MockState* mock_state() { return &state; }

int hipInit(unsigned /*flags*/) { return 0; }
int hipRuntimeGetVersion(int* version) { return answer(version, 70152802); }
int hipGetLastError() { return 0; }
const char* hipGetErrorString(int /*error*/) { return "mock error"; }
int hipGetDeviceCount(int* count) { return answer(count, 2); }
int hipDeviceGet(int* device, int index) { return answer(device, index); }
int hipDeviceGetName(char* name, int size, int /*device*/) {
  return std::strncpy(name, "Mock", size) == name ? 0 : kInvalid;
}
int hipDeviceGetAttribute(int* value, int which, int device) {
  return answer(value, which == 63 ? 10 + device : 60000);
}
int hipGetDevice(int* device) { return answer(device, state.current_device); }
int hipSetDevice(int device) { return answer(&state.current_device, device); }

int hipGetDevicePropertiesR0600(char* properties, int /*device*/) {
  std::memset(properties, 0x55, 1472);
  std::strcpy(properties, "Mock gfx card");
  std::strcpy(properties + 1160, state.amd_architecture.c_str());
  return 0;
}

int hipModuleLoadData(const void** module, const void* image) { return answer(module, image, load_module(image)); }

int hipModuleGetFunction(void** function, void* /*module*/, const char* name) {
  return answer(function, new_function(name, 60000), unsafe_call());
}

int hipModuleLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                          unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments, void** /*extra*/) {
  return launch(function, x * y * z, threads_x * threads_y * threads_z, shared_bytes, stream, arguments);
}

int hipMemsetD8Async(void* /*memory*/, unsigned char value, size_t bytes, void* stream) {
  return record("fill " + std::to_string(bytes) + " with " + std::to_string(value), stream);
}

int hipMallocAsync(void** memory, size_t bytes, void* stream) {
  return answer(memory, new_memory(), record("allocate " + std::to_string(bytes), stream));
}

int hipFreeAsync(void* /*memory*/, void* stream) { return record("free", stream); }
int hipHostMalloc(void** memory, size_t /*bytes*/, unsigned /*flags*/) {
  return answer(memory, new_memory(), unsafe_call());
}
int hipStreamCreateWithFlags(void** stream, unsigned flags) { return create_stream(*stream, flags == 1); }
int hipStreamSynchronize(void* stream) { return unsafe_call() + record("wait", stream); }
int hipStreamDestroy(void* /*stream*/) { return --state.own_streams >= 0 ? 0 : kInvalid; }
int hipThreadExchangeStreamCaptureMode(int* mode) {
  return answer(mode, std::exchange(state.relaxed, *mode == 2) ? 2 : 0);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
