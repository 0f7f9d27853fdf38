// Gives the Python tests the emulator.
#include "emulator/emulator.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

void emulate(Stack& stack) { emulator::emulate(stack.take<std::string>()); }

void reports(Stack& stack) { stack.give(emulator::take_reports()); }

std::vector<Operator> operators() {
  return {{"gpu_emulate(str architecture) -> ()", boxed<emulate>}, {"gpu_reports() -> str", boxed<reports>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
