// A vendor's driver. HIP's interface follows CUDA's closely, so most calls differ only in name.
#pragma once

#include <memory>

#include "core/error.h"
#include "gpu/runtime/compiling_gpu.h"
#include "gpu/runtime/library.h"

namespace tilewright::gpu {

class Driver {
 public:
  /// A function of the driver's, which returns 0 on success.
  template <class... Arguments>
  class Call {
   public:
    Call(Driver* driver, const char* name)
        : driver_(driver), name_(name), function_(driver->library_.find<int(Arguments...)>(name)) {
      if (function_ == nullptr) driver->missing_calls_ += concat(" ", name);
    }
    Call(Driver* driver, const char* cuda_name, const char* hip_name)
        : Call(driver, driver->is_cuda_ ? cuda_name : hip_name) {}

    void operator()(Arguments... arguments) const {
      require<std::runtime_error>(function_ != nullptr, "tilewright: the GPU driver is too old to have ", name_);
      const int status = function_(arguments...);
      if (status != 0) fail<std::runtime_error>("tilewright: ", name_, " failed: ", driver_->explain(status));
    }

    /// For cleaning up, where an error has nowhere to go.
    void attempt(Arguments... arguments) const noexcept {
      if (function_ != nullptr) function_(arguments...);
    }

   private:
    const Driver* driver_;
    const char* name_;
    int (*function_)(Arguments...);
  };

  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  /// "CUDA 13.0"
  [[nodiscard]] virtual std::string name() const = 0;
  /// Starts no context. Throws for a card that is not supported.
  [[nodiscard]] virtual Properties properties(int index) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Gpu> open(int index) const = 0;
  [[nodiscard]] int device_count() const;
  /// The functions that it is too old to have, each after a space.
  [[nodiscard]] const std::string& missing_calls() const { return missing_calls_; }

 protected:
  Driver(Library library, bool is_cuda) : library_(std::move(library)), is_cuda_(is_cuda) {}

  [[nodiscard]] const Library& library() const { return library_; }
  [[nodiscard]] int version() const;

 private:
  [[nodiscard]] virtual std::string explain(int status) const = 0;

  Library library_;
  bool is_cuda_;
  std::string missing_calls_;

 public:
  // Modules, functions, streams and device addresses are all the size of a pointer, and enumerations that of an int.
  Call<unsigned> initialise{this, "cuInit", "hipInit"};
  Call<int*> get_version{this, "cuDriverGetVersion", "hipRuntimeGetVersion"};
  Call<int*> count_devices{this, "cuDeviceGetCount", "hipGetDeviceCount"};
  Call<int*, int> get_device{this, "cuDeviceGet", "hipDeviceGet"};
  Call<char*, int, int> get_name{this, "cuDeviceGetName", "hipDeviceGetName"};
  Call<int*, int, int> get_attribute{this, "cuDeviceGetAttribute", "hipDeviceGetAttribute"};
  Call<void**, const void*> load_module{this, "cuModuleLoadData", "hipModuleLoadData"};
  Call<void**, void*, const char*> get_function{this, "cuModuleGetFunction", "hipModuleGetFunction"};
  Call<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**> launch{
      this, "cuLaunchKernel", "hipModuleLaunchKernel"};
  Call<void*, unsigned char, size_t, void*> fill{this, "cuMemsetD8Async", "hipMemsetD8Async"};
  Call<void**, size_t, void*> allocate{this, "cuMemAllocAsync", "hipMallocAsync"};
  Call<void*, void*> release{this, "cuMemFreeAsync", "hipFreeAsync"};
  Call<void**, size_t, unsigned> allocate_on_host{this, "cuMemHostAlloc", "hipHostMalloc"};
  Call<void**, unsigned> create_stream{this, "cuStreamCreate", "hipStreamCreateWithFlags"};
  Call<void*> wait_for_stream{this, "cuStreamSynchronize", "hipStreamSynchronize"};
  Call<void*> destroy_stream{this, "cuStreamDestroy_v2", "hipStreamDestroy"};
  Call<int*> exchange_capture_mode{this, "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"};

  /// The properties of an architecture, with the card's own name and the values of these two attributes.
  [[nodiscard]] Properties describe_card(int index, std::string_view architecture, int processors_attribute,
                                         int shared_bytes_attribute) const;
  [[nodiscard]] int device(int index) const;
  [[nodiscard]] int attribute(int index, int which) const;
};

Library cuda_library();
Library hip_library();
std::unique_ptr<Driver> cuda_driver(Library library);
std::unique_ptr<Driver> hip_driver(Library library);

}  // namespace tilewright::gpu
