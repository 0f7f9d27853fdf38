// What the SYCL driver, a library of its own, gives to the rest.
//
// SYCL has only a C++ interface, which changes with each major release, so there is one driver per SYCL runtime. The
// two sides may have different C++ libraries: only plain types cross, and no exception does.
#pragma once

#include <cstddef>

namespace tilewright::gpu {

struct SyclCard {
  char name[256];
  int processors;
  int shared_bytes;
  bool has_waves_of_16;
  bool has_xmx;  ///< For waves of 16.
  bool has_tf32;
};

struct SyclUnit {
  const char* text;
  const char* const* paths;
  const char* const* includes;
  size_t include_count;
  const char* const* flags;
  size_t flag_count;
};

/// A queue is a sycl::queue*. What a call returns, directly or by pointer, is valid until the thread's next call.
class SyclDriver {
 public:
  /// Null on success.
  using Error = const char*;

  /// The function that returns the driver. Its number changes whenever this file does.
  static constexpr const char* kEntry = "tilewright_sycl_driver_1";

  /// Of the nth Level Zero GPU. Leaves the name empty if there is none.
  virtual Error describe_gpu(int index, SyclCard* card) const = 0;
  virtual Error describe(void* queue, SyclCard* card) const = 0;
  /// An in-order queue on the device of `like`, or on SYCL's default device if that is null. It is never closed.
  virtual Error open_queue(void* like, void** queue) const = 0;
  virtual Error wait(void* queue) const = 0;

  /// To SPIR-V, which is the same for every device.
  virtual Error compile(void* queue, const SyclUnit* unit, const char** code, size_t* bytes) const = 0;
  virtual Error load(void* queue, const char* code, size_t bytes, void** kernel) const = 0;
  virtual Error launch(void* queue, void* kernel, size_t blocks, size_t threads, size_t shared_bytes,
                       const void* argument, size_t argument_bytes) const = 0;

  virtual Error allocate(void* queue, size_t bytes, bool on_host, void** memory) const = 0;
  virtual Error clear(void* queue, void* memory, size_t bytes) const = 0;
  /// Waits for the queue, since SYCL frees at once.
  virtual Error release(void* queue, void* memory) const = 0;

 protected:
  ~SyclDriver() = default;
};

}  // namespace tilewright::gpu
