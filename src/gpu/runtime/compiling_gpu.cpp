#include "gpu/runtime/compiling_gpu.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <limits>

#include "core/error.h"

namespace tilewright::gpu {
namespace {

constexpr int kHostWords = 32;
constexpr int kMaxThreads = 1024;

}  // namespace

bool fits_tensor_map(const TensorView& tensor) {
  if (tensor.rank < 1 || tensor.rank > 5 || reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return false;
  for (int d = 0; d < tensor.rank; ++d) {
    if (tensor.sizes[d] < 1 || tensor.sizes[d] > std::numeric_limits<int32_t>::max()) return false;
    if (tensor.sizes[d] == 1) continue;
    const int64_t step = tensor.strides[d] * size_of(tensor.dtype);
    if (d == tensor.rank - 1 ? tensor.strides[d] != 1 : step == 0 || step % 16 != 0 || step >> 40 != 0) return false;
  }
  return true;
}

KernelSource CompilingGpu::self_test_source() { return {"#include \"dialect/self_test.h\"\n", "self_test"}; }

const Kernel& CompilingGpu::kernel(const KernelSource& source) {
  std::unique_lock slots_lock(slots_mutex_);
  Slot& slot = slots_[source.text];
  slots_lock.unlock();
  // Only the threads that want this kernel wait for its compiler.
  const std::lock_guard lock(slot.building);
  if (!slot.kernel) slot.kernel = make_kernel(source, tested_products() == Products::Plain);
  return *slot.kernel;
}

std::unique_ptr<Kernel> CompilingGpu::make_kernel(const KernelSource& source, bool plain_products) {
  auto kernel = std::make_unique<Kernel>(Kernel{source.entry, build(compiler(), properties_, source, plain_products)});
  kernel->function = load(*kernel);
  return kernel;
}

CompilingGpu::Products CompilingGpu::run_self_test() {
  const auto warn = [&](std::string_view types, std::string_view outcome) {
    std::fputs(
        concat("tilewright: warning: the matrix instructions of ", properties_.name, " (", properties_.architecture,
               ") failed their self-test for ", types, ". ", outcome, ". Please report this.\n")
            .c_str(),
        stderr);
  };
  const auto use_plain_products = [&](std::string_view types) {
    warn(types, "Kernels will use plain multiply-adds, which are much slower");
    return Products::Plain;
  };
  if (!self_test_) {
    auto kernel =
        std::make_unique<Kernel>(Kernel{"self_test", build(compiler(), properties_, self_test_source(), false)});
    try {
      kernel->function = load(*kernel);
    } catch (const std::runtime_error& error) {
      // Only SYCL's drivers compile what they load, and may not know an instruction that the card has.
      if (properties_.dialect != Dialect::Intel) throw;
      return use_plain_products(concat("every type (", error.what(), ")"));
    }
    self_test_ = std::move(kernel);
  }
  volatile int32_t* verdicts = zeroed_words();
  run_now(*self_test_, {.blocks = 1,
                        .threads = properties_.wave_size,
                        .shared_bytes = 4096,
                        .argument = static_cast<const void*>(&verdicts),
                        .argument_bytes = sizeof(verdicts)});
  std::string failed;
  for (int n = 0; const char* type : {"bfloat16", "float16", "float32", "TF32"}) {
    if (verdicts[n++] != 1) failed += concat(failed.empty() ? "" : ", ", type);
  }
  if (!failed.empty()) return use_plain_products(failed);
  const int32_t of_fp8 = verdicts[4];
  if (of_fp8 == 2) warn("FP8", "FP8 operands will be widened first, which is slower");
  return of_fp8 == 1 ? Products::Matrix : Products::MatrixButFp8;
}

CompilingGpu::Products CompilingGpu::tested_products() {
  const std::lock_guard lock(products_mutex_);
  if (products_ == Products::Untested) products_ = run_self_test();
  return products_;
}

bool CompilingGpu::has_fp8_products() { return properties_.fp8 && tested_products() == Products::Matrix; }

void CompilingGpu::launch(const Kernel& kernel, const Launch& launch, const Context& context) {
  if (launch.blocks == 0) return;
  using Error = std::runtime_error;
  require<Error>(launch.threads > 0 && launch.threads <= kMaxThreads && launch.threads % properties_.wave_size == 0,
                 kernel.entry, ": a block of ", launch.threads, " threads is not whole waves of ",
                 properties_.wave_size, ", up to ", kMaxThreads);
  require<Error>(launch.shared_bytes >= 0 && launch.shared_bytes <= properties_.shared_bytes, kernel.entry, ": needs ",
                 launch.shared_bytes, " bytes of shared memory, but ", properties_.name, " has ",
                 properties_.shared_bytes);
  // AMD and Intel count a grid in threads.
  const int64_t most_blocks = properties_.dialect == Dialect::Nvidia
                                  ? std::numeric_limits<int32_t>::max()
                                  : std::numeric_limits<uint32_t>::max() / launch.threads;
  require<Error>(launch.blocks > 0 && launch.blocks <= most_blocks, kernel.entry, ": needs ", launch.blocks,
                 " blocks, but ", properties_.name, " can launch ", most_blocks);
  submit(kernel, launch, context);
}

volatile int32_t* CompilingGpu::zeroed_words() {
  auto* words = static_cast<int32_t*>(allocate_on_host(kHostWords * sizeof(int32_t)));
  std::fill_n(words, kHostWords, 0);
  return words;
}

volatile int32_t* CompilingGpu::fault_words() {
  const std::lock_guard lock(faults_mutex_);
  if (fault_words_ == nullptr) fault_words_ = zeroed_words();
  return fault_words_;
}

TensorMap CompilingGpu::tensor_map(const TensorView& tensor, std::span<const int> box, int swizzle_bytes) {
  using Error = std::runtime_error;
  require<Error>(properties_.runs_hopper_kernels, "tensor_map: ", properties_.name, " has no tensor maps");
  require<Error>(fits_tensor_map(tensor) && std::ssize(box) == tensor.rank, "tensor_map: no map describes the tensor ",
                 tensor, " with a box of ", box.size(), " dimensions");
  const int row_bytes = box.back() * size_of(tensor.dtype);
  require<Error>(std::ranges::all_of(box, [](int size) { return size >= 1 && size <= 256; }) && row_bytes % 16 == 0,
                 "tensor_map: a box has 1 to 256 elements each way, and rows that are a multiple of 16 bytes");
  require<Error>(swizzle_bytes == 0 ||
                     (std::ranges::contains(std::array{32, 64, 128}, swizzle_bytes) && row_bytes <= swizzle_bytes),
                 "tensor_map: rows of ", row_bytes, " bytes cannot have a swizzle of ", swizzle_bytes);
  TensorMap map{};
  encode_tensor_map(map, tensor, box, swizzle_bytes);
  return map;
}

}  // namespace tilewright::gpu
