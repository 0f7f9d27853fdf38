// The process's driver and its cards.
#include <algorithm>
#include <atomic>
#include <map>

#include "core/fork_safety.h"
#include "gpu/runtime/driver.h"
#include "gpu/runtime/stand_in.h"
#include "gpu/runtime/sycl.h"
#include "tilewright/gpu.h"

namespace tilewright::gpu {
namespace {

std::atomic<Gpu*> stand_in = nullptr;
std::atomic<SyclQueueOf*> sycl_queue_of = nullptr;

std::unique_ptr<Driver> open_driver() {
  // A machine may have both. Device addresses come from the one that the program has loaded.
  if (loaded_library("libamdhip64.so").empty()) {
    if (Library cuda = cuda_library()) return cuda_driver(std::move(cuda));
  }
  Library hip = hip_library();
  require<std::runtime_error>(static_cast<bool>(hip),
                              "tilewright: found neither NVIDIA's driver (libcuda.so.1) nor HIP (libamdhip64.so)",
                              hip.complaint());
  return hip_driver(std::move(hip));
}

const Driver& driver() {
  // Never destroyed: at exit the driver may be gone before this would be.
  return *initialize_once([] { return open_driver(); });
}

/// A line whose value is the text, or else why there is none.
template <class Text>
std::string line(std::string_view name, const Text& text) {
  try {
    return concat(name, ": ", text(), "\n");
  } catch (const std::runtime_error& error) {
    constexpr std::string_view kPrefix = "tilewright: ";
    std::string reason = error.what();
    if (reason.starts_with(kPrefix)) reason.erase(0, kPrefix.size());
    std::ranges::replace(reason, '\n', ' ');
    return concat(name, ": unavailable: ", reason, "\n");
  }
}

std::string describe_card(const Properties& card) {
  return concat(card.name, ", ", card.architecture, ", ", card.processors, " processors, ", card.shared_bytes / 1024,
                " KiB of shared memory, ", card.runs_hopper_kernels ? "Hopper and portable" : "portable", " kernels");
}

std::string describe_sycl() {
  std::vector<SyclCard> cards;
  std::string text = line("driver", [&] {
    cards = sycl_cards();
    return concat(sycl_name(), "\ndevices: ", cards.size());
  });
  for (int index = 0; const SyclCard& card : cards) {
    text += line(concat("gpu ", index++), [&] { return describe_card(properties_of(card)); });
  }
  return text + line("intel compiler", [] { return SyclCompiler(nullptr).identity(); });
}

std::string describe_cuda_or_hip() {
  int count = 0;
  bool has_driver = false;
  std::string text = line("driver", [&] {
    has_driver = !driver().name().empty();
    return concat(driver().name(), driver().missing_calls().empty() ? "" : ", which lacks", driver().missing_calls());
  });
  if (has_driver) text += line("devices", [&] { return count = driver().device_count(); });
  for (int index = 0; index < count; ++index) {
    text += line(concat("gpu ", index), [&] { return describe_card(driver().properties(index)); });
  }
  text += line("nvidia compiler", [] { return vendor_compiler(Dialect::Nvidia).identity(); });
  return text + line("amd compiler", [] { return vendor_compiler(Dialect::Cdna).identity(); });
}

std::unique_ptr<Gpu> open_card(Device device) {
  if (SyclQueueOf* queue_of = sycl_queue_of) {
    void* queue = queue_of(device.index);
    require<std::runtime_error>(queue != nullptr, "tilewright: there is no SYCL queue for ", device);
    return std::make_unique<SyclGpu>(queue, properties_of_queue(queue));
  }
  const int count = driver().device_count();
  require<std::runtime_error>(device.index >= 0 && device.index < count, "tilewright: there is no ", device, ": ",
                              driver().name(), " has ", count);
  return driver().open(device.index);
}

}  // namespace

void use_sycl(SyclQueueOf* queue_of) { sycl_queue_of = queue_of; }

void stand_in_for_cpu(Gpu* gpu) { stand_in = gpu; }

Gpu* gpu_for(Device device) {
  if (device.type == DeviceType::Cpu) {
    Gpu* compile_target = get_compile_target();
    return compile_target != nullptr ? compile_target : stand_in.load();
  }
  static constinit ForkSafeMutex mutex;
  const std::lock_guard lock(mutex);
  static auto& cards = *new std::map<int, std::unique_ptr<Gpu>>;
  std::unique_ptr<Gpu>& card = cards[device.index];
  if (!card) card = open_card(device);
  return card.get();
}

std::string describe() {
  return concat(sycl_queue_of != nullptr ? describe_sycl() : describe_cuda_or_hip(),
                "cache: ", cache_directory().native());
}

}  // namespace tilewright::gpu
