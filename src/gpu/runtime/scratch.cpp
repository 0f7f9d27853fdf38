#include "gpu/runtime/device.h"

namespace tilewright::gpu {

Scratch::~Scratch() {
  for (void* memory : owned_) gpu_.release(memory, context_);
}

void* Scratch::take(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context_.workspace != nullptr) return context_.workspace->allocate(bytes);
  owned_.reserve(owned_.size() + 1);
  return owned_.emplace_back(gpu_.allocate(bytes, context_));
}

}  // namespace tilewright::gpu
