#include "gpu/runtime/sycl.h"

#include <cstring>

#include "core/error.h"
#include "core/fork_safety.h"
#include "core/system.h"
#include "gpu/kernels/dialect/intel_arguments.h"
#include "gpu/runtime/architecture.h"
#include "gpu/runtime/library.h"

namespace tilewright::gpu {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRuntimeStem = "libsycl.so.";
constexpr std::string_view kGetRuntime =
    "Install an XPU build of PyTorch, or set TILEWRIGHT_SYCL_ROOT to a oneAPI of version 2025.3 or later.";

constexpr int kStoreThreads = 32;

const KernelSource& store_piece_source() {
  return initialize_once([] { return KernelSource{"#include \"dialect/intel_store_piece.h\"\n", "store_piece"}; });
}

void succeed(SyclDriver::Error error, std::string_view action) {
  if (error != nullptr) fail<std::runtime_error>("tilewright: SYCL could not ", action, ": ", error);
}

fs::path find_runtime() {
  const Library runtime(kRuntimeStem, {directory_from("TILEWRIGHT_SYCL_ROOT", "lib"), "libsycl.so.9", "libsycl.so.8"});
  require<std::runtime_error>(static_cast<bool>(runtime),
                              "tilewright: Intel GPUs need the SYCL runtime (libsycl.so), which was not found. ",
                              kGetRuntime, runtime.complaint());
  return runtime.path();
}

const fs::path& runtime_path() {
  return initialize_once([] { return find_runtime(); });
}

const SyclDriver& open_driver() {
  const std::string name =
      concat("libtilewright_sycl.so.", std::stoi(runtime_path().filename().native().substr(kRuntimeStem.size())));
  const fs::path own_directory = system::own_library().parent_path();
  const Library library(name, {own_directory, directory_from("TILEWRIGHT_SYCL_ROOT", "lib"), name});
  auto* entry = library.find<const SyclDriver*()>(SyclDriver::kEntry);
  require<std::runtime_error>(entry != nullptr, "tilewright: Intel GPUs need the SYCL driver (", name, "), which ",
                              library ? "is from another version of Tilewright" : "was not found",
                              ". Install Tilewright from source beside PyTorch's XPU build, or run in its source tree: "
                              "scripts/build-sycl-driver ",
                              runtime_path().parent_path().parent_path().native(), " ", own_directory.native(),
                              library.complaint());
  return *entry();
}

}  // namespace

const SyclDriver& sycl_driver() {
  return *initialize_once([] { return &open_driver(); });
}

std::string sycl_name() {
  sycl_driver();
  return concat("SYCL (", runtime_path().filename().native(), ")");
}

void* open_default_sycl_queue() {
  void* queue = nullptr;
  succeed(sycl_driver().open_queue(nullptr, &queue), "open a queue");
  return queue;
}

Properties properties_of(const SyclCard& card) {
  require<std::runtime_error>(card.has_waves_of_16, "tilewright: ", card.name, " has no sub-groups of 16");
  Properties properties = properties_of(card.has_xmx ? "xe2" : "xe1");
  properties.name = card.name;
  properties.processors = card.processors;
  properties.shared_bytes = card.shared_bytes;
  properties.has_tf32 = card.has_tf32;
  return properties;
}

Properties properties_of_queue(void* queue) {
  SyclCard card{};
  succeed(sycl_driver().describe(queue, &card), "describe a device");
  return properties_of(card);
}

std::vector<SyclCard> sycl_cards() {
  std::vector<SyclCard> cards;
  for (SyclCard card{};; cards.push_back(card)) {
    succeed(sycl_driver().describe_gpu(static_cast<int>(cards.size()), &card), "list its devices");
    if (card.name[0] == '\0') return cards;
  }
}

SyclCompiler::SyclCompiler(void* queue, std::vector<std::string> more_flags)
    : queue_(queue), flags_(std::move(more_flags)) {
  flags_.insert(flags_.end(),
                {"-std=c++20", "-nostdinc", "-fno-fast-math", "-ffp-contract=off", "-fno-strict-aliasing",
                 "-fno-sycl-instrument-device-code",
                 // The driver passes both arguments of a kernel, whether or not it uses them.
                 "-fno-sycl-dead-args-optimization",
                 // Otherwise it prints a warning for each XMX function, which only a card's own driver defines.
                 "-fsycl-allow-device-image-dependencies"});
  const fs::path library = runtime_path().parent_path() / "libsycl-jit.so";
  std::error_code absent;
  const uintmax_t bytes = fs::file_size(library, absent);
  require<std::runtime_error>(!absent, "tilewright: Intel GPUs need SYCL's kernel compiler (", library.native(),
                              "), which was not found. ", kGetRuntime);
  identity_ = concat("SYCL kernel compiler (", runtime_path().filename().native(), ", ", bytes, " bytes)");
}

Binary SyclCompiler::compile(const Unit& unit) const {
  const UnitPointers pointers(unit);
  // A lambda that stayed a call would keep all that it captures in memory, the kernel's argument included.
  const std::string text = "#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)\n" +
                           unit.source.text + "\n#pragma clang attribute pop\n";
  const SyclUnit request{text.c_str(),          pointers.paths.data(), pointers.texts.data(),
                         pointers.paths.size(), pointers.flags.data(), pointers.flags.size()};
  const char* code = nullptr;
  size_t bytes = 0;
  if (const SyclDriver::Error error = sycl_driver().compile(queue_, &request, &code, &bytes)) return {.log = error};
  return {.code = std::string(code, bytes)};
}

// Without XMX there is no instruction to test.
SyclGpu::SyclGpu(void* queue, const Properties& properties, std::vector<std::string> more_flags)
    : CompilingGpu(properties, properties.architecture == "xe1" ? Products::Matrix : Products::Untested),
      queue_(queue),
      compiler_(queue, std::move(more_flags)) {}

void* SyclGpu::load(const Kernel& kernel) {
  void* function = nullptr;
  const std::string& code = kernel.binary.code;
  succeed(driver_.load(queue_, code.data(), code.size(), &function), "build " + kernel.entry);
  return function;
}

void SyclGpu::queue(const Kernel& kernel, const Launch& launch, void* stream) {
  if (const SyclDriver::Error error = driver_.launch(queue_for(stream), kernel.function, launch.blocks, launch.threads,
                                                     launch.shared_bytes, launch.argument, launch.argument_bytes)) {
    succeed(error, concat("launch ", kernel.entry, " with ", launch.blocks, " blocks of ", launch.threads,
                          " threads and ", launch.shared_bytes, " bytes of shared memory"));
  }
}

void SyclGpu::submit(const Kernel& kernel, const Launch& launch, const Context& context) {
  tw::ArgumentPiece piece{};
  if (launch.argument_bytes <= sizeof(piece)) return queue(kernel, launch, context.stream);
  constexpr size_t kStep = sizeof(piece.words);
  const auto send = [&](const Kernel& target, Launch shape, size_t from, const char* rest) {
    piece.rest = reinterpret_cast<uint64_t>(rest);
    std::memcpy(piece.words, static_cast<const char*>(launch.argument) + from,
                std::min(kStep, launch.argument_bytes - from));
    shape.argument = &piece;
    shape.argument_bytes = sizeof(piece);
    queue(target, shape, context.stream);
  };
  Scratch scratch(*this, context);
  const char* rest = scratch.allocate(static_cast<int64_t>(launch.argument_bytes));
  for (size_t from = kStep; from < launch.argument_bytes; from += kStep) {
    send(this->kernel(store_piece_source()), {.blocks = 1, .threads = kStoreThreads}, from, rest + from - kStep);
  }
  send(kernel, launch, 0, rest);
}

void SyclGpu::wait(void* stream) const { succeed(driver_.wait(queue_for(stream)), "finish its work"); }

void SyclGpu::run_now(const Kernel& kernel, const Launch& launch) {
  void* own_queue = nullptr;
  succeed(driver_.open_queue(queue_, &own_queue), "open a queue");
  queue(kernel, launch, own_queue);
  wait(own_queue);
}

void SyclGpu::clear(void* memory, size_t bytes, const Context& context) {
  if (bytes > 0) succeed(driver_.clear(queue_for(context.stream), memory, bytes), "clear memory");
}

void* SyclGpu::allocate_on_host(size_t bytes) {
  void* memory = nullptr;
  succeed(driver_.allocate(queue_, bytes, true, &memory), "allocate host memory");
  return memory;
}

void* SyclGpu::allocate(size_t bytes, const Context& /*context*/) {
  void* memory = nullptr;
  succeed(driver_.allocate(queue_, bytes, false, &memory), "allocate memory");
  return memory;
}

void SyclGpu::release(void* memory, const Context& context) noexcept {
  // Only a broken device refuses, and its next call says so.
  driver_.release(queue_for(context.stream), memory);
}

}  // namespace tilewright::gpu
