// The HIP runtime. The numbers are those of hip_runtime_api.h, and have not changed since ROCm 5.
#include "gpu/runtime/driver_gpu.h"

namespace tilewright::gpu {
namespace {

constexpr int kProcessorCount = 63, kMostSharedBytes = 74;
constexpr unsigned kPortableMappedAndCoherent = 0x40000003;

class Hip final : public Driver {
 public:
  explicit Hip(Library library) : Driver(std::move(library), false) {}

  [[nodiscard]] std::string name() const override {
    return concat("HIP ", version() / 10'000'000, ".", version() / 100'000 % 100);
  }

  [[nodiscard]] Properties properties(int index) const override {
    return describe_card(index, architecture(index), kProcessorCount, kMostSharedBytes);
  }

  [[nodiscard]] std::unique_ptr<Gpu> open(int index) const override;

  Call<int*> get_current{this, "hipGetDevice"};
  Call<int> set_current{this, "hipSetDevice"};

 private:
  /// Only hipDeviceProp_t holds it, and that struct's layout varies. So this looks for text such as "gfx942:xnack-",
  /// from the end, since the card's name and identifier come before it.
  [[nodiscard]] std::string architecture(int index) const {
    std::string bytes(16384, '\0');
    get_properties_(bytes.data(), index);
    const size_t begin = bytes.rfind("gfx");
    require<std::runtime_error>(begin != std::string::npos, "tilewright: HIP names no architecture for GPU ", index);
    return bytes.substr(begin, bytes.find_first_not_of("0123456789abcdef", begin + 3) - begin);
  }

  [[nodiscard]] std::string explain(int status) const override {
    // Otherwise PyTorch's next check would find this error and take it for its own.
    clear_error_.attempt();
    auto* text = library().find<const char*(int)>("hipGetErrorString");
    return concat(text != nullptr ? text(status) : "unknown error", " (HIP error ", status, ")");
  }

  Call<void*, int> get_properties_{this, "hipGetDevicePropertiesR0600"};
  Call<> clear_error_{this, "hipGetLastError"};
};

class HipGpu final : public DriverGpu {
 public:
  HipGpu(const Hip& hip, int index)
      : DriverGpu(hip, hip.properties(index), kPortableMappedAndCoherent), hip_(hip), index_(index) {}

 private:
  [[nodiscard]] int enter() const override {
    int current = 0;
    hip_.get_current(&current);
    if (current == index_) return kAlreadyCurrent;
    hip_.set_current(index_);
    return current;
  }

  void leave(int previous) const noexcept override { hip_.set_current.attempt(previous); }

  const Hip& hip_;
  int index_;
};

std::unique_ptr<Gpu> Hip::open(int index) const { return std::make_unique<HipGpu>(*this, index); }

}  // namespace

Library hip_library() {
  return {"libamdhip64.so",
          {directory_from("ROCM_PATH", "lib"), "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib"}};
}

std::unique_ptr<Driver> hip_driver(Library library) { return std::make_unique<Hip>(std::move(library)); }

}  // namespace tilewright::gpu
