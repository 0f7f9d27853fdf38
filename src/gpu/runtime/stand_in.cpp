#include "gpu/runtime/stand_in.h"

#include <cstring>
#include <map>
#include <new>
#include <utility>

#include "gpu/runtime/architecture.h"
#include "tilewright/gpu.h"

namespace tilewright::gpu {
namespace {

constexpr std::align_val_t kAlignment{256};

thread_local CompileOnlyGpu* compile_target = nullptr;

/// Null for an empty `architecture`.
CompileOnlyGpu* open_compile_target(std::string_view architecture) {
  if (architecture.empty()) return nullptr;
  static constinit ForkSafeMutex mutex;
  const std::lock_guard lock(mutex);
  static auto& gpus = *new std::map<std::string, CompileOnlyGpu>;
  CompileOnlyGpu& gpu = gpus.try_emplace(std::string(architecture), properties_of(architecture)).first->second;
  gpu.build_self_test();
  return &gpu;
}

}  // namespace

void StandInGpu::clear(void* memory, size_t bytes, const Context& /*context*/) {
  if (bytes > 0) std::memset(memory, 0, bytes);
}

void* StandInGpu::allocate(size_t bytes, const Context& /*context*/) {
  return std::memset(::operator new(bytes, kAlignment), 0xFF, bytes);
}

void StandInGpu::release(void* memory, const Context& /*context*/) noexcept { ::operator delete(memory, kAlignment); }

void* StandInGpu::allocate_on_host(size_t bytes) {
  const std::lock_guard lock(host_mutex_);
  return host_memory_.emplace_back(bytes).data();
}

void CompileOnlyGpu::build_self_test() { kernel(self_test_source()); }

Gpu* get_compile_target() { return compile_target; }

std::string compile_for(std::string_view architecture) {
  const Gpu* previous_target = std::exchange(compile_target, open_compile_target(architecture));
  return previous_target != nullptr ? previous_target->properties().architecture : "";
}

CompileScope::CompileScope(std::string_view architecture)
    : previous_target_(std::exchange(compile_target, open_compile_target(architecture))) {}

CompileScope::~CompileScope() { compile_target = previous_target_; }

}  // namespace tilewright::gpu
