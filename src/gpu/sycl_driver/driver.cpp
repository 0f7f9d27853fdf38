// The only code that includes SYCL. It holds no kernel, so any C++ compiler builds it.
#include <algorithm>
#include <span>
#include <string>
#include <sycl/sycl.hpp>
#include <vector>

#include "gpu/sycl_driver/interface.h"

namespace tilewright::gpu {
namespace {

namespace extension = sycl::ext::oneapi::experimental;

/// A directory that exists only in the compiler's memory.
constexpr std::string_view kIncludeRoot = "/tilewright-kernels/";
/// The compiler's name for what dialect/intel_instructions.h defines.
constexpr const char* kKernelName = "__sycl_kernel_tilewright";
/// The kernel rounds the address of its shared memory up to this.
constexpr size_t kSharedAlignment = 64;
/// Room for that, and for the word in which the kernel keeps the address.
constexpr int kReservedSharedBytes = 1024;

thread_local std::string returned_text;

template <class Action>
SyclDriver::Error attempt(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return (returned_text = error.what()).c_str();
  }
}

sycl::queue& queue_at(void* queue) { return *static_cast<sycl::queue*>(queue); }

bool has_matrix_instruction(const sycl::device& device, extension::matrix::matrix_type type) {
  return device.is_gpu() && device.has(sycl::aspect::ext_intel_matrix) &&
         std::ranges::any_of(device.get_info<extension::info::device::matrix_combinations>(),
                             [&](const auto& shape) { return shape.atype == type && shape.nsize == 16; });
}

SyclCard card_of(const sycl::device& device) {
  namespace info = sycl::info::device;
  // An Xe core, which is what holds a block's shared memory, has 8 of the units that SYCL counts, or 16 before Xe2.
  const auto units = static_cast<int>(device.get_info<info::max_compute_units>());
  const bool has_xmx = has_matrix_instruction(device, extension::matrix::matrix_type::bf16);
  SyclCard card{.name = {},
                .processors = std::max(1, units / (has_xmx ? 8 : 16)),
                .shared_bytes = static_cast<int>(device.get_info<info::local_mem_size>()) - kReservedSharedBytes,
                .has_waves_of_16 = std::ranges::count(device.get_info<info::sub_group_sizes>(), 16) != 0,
                .has_xmx = has_xmx,
                .has_tf32 = has_matrix_instruction(device, extension::matrix::matrix_type::tf32)};
  device.get_info<info::name>().copy(card.name, sizeof(card.name) - 1);
  return card;
}

/// SYCL shows the code only of a linked image, and linking would build each kernel twice.
struct ImageReader : sycl::detail::device_image_plain {
  static std::string code_of(const sycl::detail::device_image_plain& image) {
    const auto [begin, end] = (image.*&ImageReader::ext_oneapi_get_backend_content_view_impl)();
    return {reinterpret_cast<const char*>(begin), reinterpret_cast<const char*>(end)};
  }
};

std::string compile_unit(const sycl::queue& queue, const SyclUnit& unit) {
  extension::include_files includes;
  for (size_t n = 0; n < unit.include_count; ++n)
    includes.add(std::string(kIncludeRoot) + unit.paths[n], unit.includes[n]);
  std::vector<std::string> flags(unit.flags, unit.flags + unit.flag_count);
  flags.push_back("-I" + std::string(kIncludeRoot));
  // Kernels use no device library, and the runtime's wheel has none.
  flags.emplace_back(__LIBSYCL_MAJOR_VERSION < 9 ? "-fno-sycl-device-lib=all" : "--no-offloadlib");
  auto source = extension::create_kernel_bundle_from_source(queue.get_context(), extension::source_language::sycl,
                                                            unit.text, extension::properties{includes});
  const auto object =
      extension::compile(source, {queue.get_device()}, extension::properties{extension::build_options{flags}});
  for (const auto& image : object) {
    if (std::string code = ImageReader::code_of(image); code.contains(kKernelName)) return code;
  }
  throw std::runtime_error("the device lacks a feature that the kernel uses, such as float64");
}

sycl::kernel load_kernel(const sycl::queue& queue, std::span<const std::byte> code) {
  auto source = extension::create_kernel_bundle_from_source(queue.get_context(), extension::source_language::spirv,
                                                            std::vector(code.begin(), code.end()));
  extension::build_options flags;
  if (std::ranges::count(queue.get_device().get_info<sycl::info::device::single_fp_config>(),
                         sycl::info::fp_config::correctly_rounded_divide_sqrt) != 0) {
    flags.add("-cl-fp32-correctly-rounded-divide-sqrt");
  }
  if (queue.get_device().is_gpu()) {
    flags.add("-cl-intel-enable-auto-large-GRF-mode");
    flags.add("-cl-intel-greater-than-4GB-buffer-required");
  }
  return extension::build(source, {queue.get_device()}, extension::properties{flags})
      .ext_oneapi_get_kernel(kKernelName);
}

class Driver final : public SyclDriver {
 public:
  Error describe_gpu(int index, SyclCard* card) const override {
    return attempt([&] {
      *card = {};
      for (const sycl::device& device : sycl::device::get_devices(sycl::info::device_type::gpu)) {
        if (device.get_backend() == sycl::backend::ext_oneapi_level_zero && index-- == 0) *card = card_of(device);
      }
    });
  }

  Error describe(void* queue, SyclCard* card) const override {
    return attempt([&] { *card = card_of(queue_at(queue).get_device()); });
  }

  Error open_queue(void* like, void** queue) const override {
    return attempt([&] {
      const sycl::property::queue::in_order in_order;
      *queue = like == nullptr ? new sycl::queue(in_order)
                               : new sycl::queue(queue_at(like).get_context(), queue_at(like).get_device(), in_order);
    });
  }

  Error wait(void* queue) const override {
    return attempt([&] { queue_at(queue).wait_and_throw(); });
  }

  Error compile(void* queue, const SyclUnit* unit, const char** code, size_t* bytes) const override {
    return attempt([&] {
      returned_text = compile_unit(queue_at(queue), *unit);
      *code = returned_text.data();
      *bytes = returned_text.size();
    });
  }

  Error load(void* queue, const char* code, size_t bytes, void** kernel) const override {
    return attempt(
        [&] { *kernel = new sycl::kernel(load_kernel(queue_at(queue), std::as_bytes(std::span(code, bytes)))); });
  }

  Error launch(void* queue, void* kernel, size_t blocks, size_t threads, size_t shared_bytes, const void* argument,
               size_t argument_bytes) const override {
    return attempt([&] {
      // This form makes no event.
      extension::submit(queue_at(queue), [&](sycl::handler& handler) {
        handler.set_arg(0, extension::raw_kernel_arg(argument, argument_bytes));
        handler.set_arg(1, sycl::local_accessor<char>(shared_bytes + kSharedAlignment, handler));
        handler.parallel_for(sycl::nd_range<1>(blocks * threads, threads), *static_cast<sycl::kernel*>(kernel));
      });
    });
  }

  Error allocate(void* queue, size_t bytes, bool on_host, void** memory) const override {
    return attempt([&] {
      *memory =
          sycl::aligned_alloc(256, bytes, queue_at(queue), on_host ? sycl::usm::alloc::host : sycl::usm::alloc::device);
      if (*memory == nullptr) throw std::runtime_error("out of memory for " + std::to_string(bytes) + " bytes");
    });
  }

  Error clear(void* queue, void* memory, size_t bytes) const override {
    return attempt([&] { extension::memset(queue_at(queue), memory, 0, bytes); });
  }

  Error release(void* queue, void* memory) const override {
    return attempt([&] {
      queue_at(queue).wait();
      sycl::free(memory, queue_at(queue));
    });
  }
};

}  // namespace
}  // namespace tilewright::gpu

extern "C" [[gnu::visibility("default")]] const tilewright::gpu::SyclDriver* tilewright_sycl_driver_1() {
  static constexpr tilewright::gpu::Driver kDriver;
  return &kDriver;
}
