#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/parallel.h"
#include "core/scalar.h"
#include "cpu/kernels.h"
#include "cpu/units/matrix_unit.h"
#include "tilewright/cpu.h"

namespace tilewright::cpu {
namespace {

/// The sum of what the tasks return, per second.
double rate_of(int64_t tasks, const Context& context, const std::function<double(int64_t)>& task) {
  std::atomic<double> total = 0;
  TaskQueue queue(tasks);
  const auto start = std::chrono::steady_clock::now();
  queue.drain(context, thread_count(context), [&] {
    while (const auto index = queue.next()) total += task(*index);
  });
  return total / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_peak(DType dtype, const Context& context) {
  constexpr int64_t kTasksPerThread = 256;
  constexpr int64_t kRounds = 50'000;
  const MatrixUnit* unit = dtype == DType::BFloat16 ? matrix_unit() : nullptr;
  const auto spin = unit != nullptr ? unit->spin : kernels_for(dtype).spin_multipliers;
  return rate_of(kTasksPerThread * thread_count(context), context, [&](int64_t) { return spin(kRounds); });
}

double measure_read_rate(const void* data, size_t bytes, const Context& context) {
  constexpr size_t kChunk = size_t{4} << 20;
  const Kernels& kernels = kernels_for(DType::Float32);
  return rate_of(ceil_div(static_cast<int64_t>(bytes), kChunk), context, [&](int64_t chunk) {
    const size_t count = std::min(kChunk, bytes - chunk * kChunk);
    kernels.read_memory(static_cast<const char*>(data) + chunk * kChunk, count);
    return static_cast<double>(count);
  });
}

}  // namespace tilewright::cpu
