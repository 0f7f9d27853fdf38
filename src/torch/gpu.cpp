#include "tilewright/gpu.h"

#include "torch/operators.h"

namespace tilewright::binding {
namespace {

void info(Stack& stack) { stack.give(gpu::describe()); }

void compile_for(Stack& stack) { stack.give(gpu::compile_for(stack.take<std::string>())); }

std::vector<Operator> operators() {
  return {{"gpu_info() -> str", boxed<info>}, {"gpu_compile_for(str architecture) -> str", boxed<compile_for>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
