#include "emulator/emulator.h"

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <utility>

#include "core/error.h"
#include "emulator/block.h"
#include "emulator/device/emulator/tensor_map.h"
#include "emulator/report.h"
#include "emulator/tools.h"
#include "gpu/runtime/architecture.h"
#include "gpu/runtime/stand_in.h"
#include "gpu/runtime/sycl.h"

namespace tilewright::emulator {
namespace {

using gpu::Kernel;
using gpu::Launch;
using gpu::Properties;

std::mutex mutex;
std::string reports;

class EmulatedGpu final : public gpu::StandInGpu {
 public:
  EmulatedGpu(const Properties& real, std::string_view mode)
      : StandInGpu(emulated(real), products_in(mode)),
        card_{real.wave_size, mode == "faulty", mode == "faulty-fp8", mode == "watched"} {}

 private:
  static Properties emulated(Properties device) {
    device.name = "emulated " + device.name;
    // So that small problems already have more work than the card has room for.
    device.processors = 4;
    return device;
  }

  static Products products_in(std::string_view mode) {
    if (mode.empty() || mode == "watched") return Products::Matrix;
    if (mode == "plain") return Products::Plain;
    require(mode == "untested" || mode == "faulty" || mode == "faulty-fp8", "emulator: there is no mode '", mode, "'");
    return Products::Untested;
  }

  [[nodiscard]] const gpu::Compiler& compiler() const override { return host_compiler(card_.watched); }

  void* load(const Kernel& kernel) override {
    const TemporaryDirectory directory;
    void* library = dlopen(directory.write("kernel.so", kernel.binary.code).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail<std::runtime_error>("emulator: ", dlerror());
    require<std::runtime_error>(dlsym(library, kernel.entry.c_str()) != nullptr, "emulator: there is no kernel ",
                                kernel.entry);
    return library;
  }

  void queue(const Kernel& kernel, const Launch& launch, void* /*stream*/) override {
    const auto& entry = *static_cast<const tw::emulator::Entry*>(dlsym(kernel.function, "tw_entry"));
    const int most_threads = *static_cast<const int*>(dlsym(kernel.function, kernel.entry.c_str()));
    try {
      require<std::runtime_error>(launch.threads <= most_threads, "it allows ", most_threads, " threads, not ",
                                  launch.threads);
      require<std::runtime_error>(launch.argument_bytes == entry.argument_bytes, "its argument has ",
                                  entry.argument_bytes, " bytes, not ", launch.argument_bytes);
      run_blocks(entry, launch, card_);
    } catch (const std::runtime_error& error) {
      fail<std::runtime_error>(kernel.entry, " on ", properties().name, ": ", error.what());
    }
  }

  void encode_tensor_map(gpu::TensorMap& map, const TensorView& tensor, std::span<const int> box,
                         int swizzle_bytes) override {
    require(tensor.rank == 4, "emulator: only tensor maps of 4 dimensions are modelled");
    tw::emulator::TensorMap fields{.data = static_cast<const char*>(tensor.data), .swizzle_bytes = swizzle_bytes};
    for (int n = 0; n < 4; ++n) {
      fields.sizes[n] = tensor.sizes[3 - n];
      fields.steps[n] = tensor.strides[3 - n] * size_of(tensor.dtype);
      fields.box[n] = box[3 - n];
    }
    std::memcpy(static_cast<void*>(&map), &fields, sizeof(fields));
  }

  Card card_;
};

/// The real SYCL driver on its CPU device, held to a card's limits. Its calls finish before they return.
/// Loops stay rolled, since that device takes 20 seconds to build each unrolled kernel.
class SyclOnCpu final : public gpu::SyclGpu {
 public:
  SyclOnCpu(const Properties& card, int wave_size)
      : SyclGpu(gpu::open_default_sycl_queue(), limited(card, wave_size), {"-DTW_UNROLL=TW_NO_UNROLL"}) {}

  void clear(void* memory, size_t bytes, const Context& context) override {
    SyclGpu::clear(memory, bytes, context);
    wait(nullptr);
  }

 private:
  static Properties limited(Properties card, int wave_size) {
    card.name = "SYCL's CPU device";
    card.wave_size = wave_size;
    card.processors = 4;
    return card;
  }

  void queue(const Kernel& kernel, const Launch& launch, void* stream) override {
    require<std::runtime_error>(launch.threads <= 512, kernel.entry, ": a card may allow only 512 threads");
    SyclGpu::queue(kernel, launch, stream);
    wait(stream);
  }
};

class ReportingGpu final : public gpu::CompileOnlyGpu {
 public:
  explicit ReportingGpu(const Properties& device) : CompileOnlyGpu(device), compiler_(compiler_for(device)) {}

 private:
  static const gpu::Compiler& compiler_for(const Properties& device) {
    try {
      const gpu::Compiler& vendors = gpu::vendor_compiler(device.dialect);
      static_cast<void>(vendors.flags(device));
      return vendors;
    } catch (const std::runtime_error&) {
      if (device.dialect == gpu::Dialect::Nvidia || device.dialect == gpu::Dialect::Intel) throw;
      return clang_for_amd();
    }
  }

  [[nodiscard]] const gpu::Compiler& compiler() const override { return compiler_; }

  void queue(const Kernel& kernel, const Launch& /*launch*/, void* /*stream*/) override {
    const std::string report = report_on(kernel, properties());
    const std::lock_guard lock(mutex);
    reports += report;
  }

  const gpu::Compiler& compiler_;
};

std::unique_ptr<gpu::Gpu> make_gpu(std::string_view name) {
  const size_t colon = name.find(':');
  const std::string_view mode = colon == std::string_view::npos ? "" : name.substr(0, colon);
  const Properties device = gpu::properties_of(name.substr(colon + 1));
  if (mode == "sycl16" || mode == "sycl32") return std::make_unique<SyclOnCpu>(device, mode == "sycl16" ? 16 : 32);
  if (mode == "compile") return std::make_unique<ReportingGpu>(device);
  return std::make_unique<EmulatedGpu>(device, mode);
}

}  // namespace

gpu::Gpu& test_gpu(std::string_view name) {
  static auto& gpus = *new std::map<std::string, std::unique_ptr<gpu::Gpu>>;
  const std::lock_guard lock(mutex);
  std::unique_ptr<gpu::Gpu>& gpu = gpus[std::string(name)];
  if (!gpu) gpu = make_gpu(name);
  return *gpu;
}

void emulate(std::string_view name) { gpu::stand_in_for_cpu(name.empty() ? nullptr : &test_gpu(name)); }

std::string take_reports() {
  const std::lock_guard lock(mutex);
  return std::exchange(reports, {});
}

}  // namespace tilewright::emulator
