#pragma once

#include <string>
#include <vector>

#include "tilewright/context.h"
#include "torch/stack.h"

namespace tilewright::binding {

struct Operator {
  std::string schema;
  void (*kernel)(uint64_t* stack, uint64_t arguments, uint64_t results);
};

template <void (*Kernel)(Stack&)>
void boxed(uint64_t* slots, uint64_t /*arguments*/, uint64_t /*results*/) {  // NOLINT(readability-non-const-parameter)
  Stack stack(slots);
  Kernel(stack);
}

/// A family of operators defines one of these at namespace scope, which adds them to the library.
struct Registration {
  explicit Registration(std::vector<Operator> (*family)()) noexcept;
};

/// PyTorch's own threads.
Context torch_context();

/// Those, and for one call on `device` its current stream and workspaces from PyTorch's allocator.
class CallContext final : Workspace {
 public:
  explicit CallContext(Device device) : device_(device) {}
  [[nodiscard]] Context get();

 private:
  void* allocate(size_t bytes) override;

  Device device_;
  // The allocator reuses memory in stream order, so these may be freed as soon as the work is queued.
  std::vector<Tensor> workspaces_;
};

}  // namespace tilewright::binding
