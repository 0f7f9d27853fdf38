#include "tilewright/cpu.h"

#include "core/error.h"
#include "torch/operators.h"

namespace tilewright::binding {
namespace {

void info(Stack& stack) {
  std::string text = concat("isa: ", cpu::instruction_set(), "\nsupported:");
  for (const std::string_view name : cpu::supported_instruction_sets()) text += concat(" ", name);
  stack.give(text);
}

void select(Stack& stack) { cpu::select_instruction_set(stack.take<std::string>()); }

void peak(Stack& stack) {
  const auto kind = stack.take<std::string>();
  require(kind == "fp32" || kind == "bf16", "cpu_peak: kind must be fp32 or bf16, but is ", kind);
  stack.give(cpu::measure_peak(kind == "bf16" ? DType::BFloat16 : DType::Float32, torch_context()));
}

void read_rate(Stack& stack) {
  const auto tensor = stack.take<Tensor>();
  const TensorView data = tensor.view("cpu_read_rate", "data");
  require(data.device.type == DeviceType::Cpu && data.is_contiguous(),
          "cpu_read_rate: data must be contiguous, on the CPU");
  stack.give(cpu::measure_read_rate(data.data, data.numel() * size_of(data.dtype), torch_context()));
}

std::vector<Operator> operators() {
  return {{"cpu_info() -> str", boxed<info>},
          {"cpu_select(str isa) -> ()", boxed<select>},
          {"cpu_peak(str kind) -> float", boxed<peak>},
          {"cpu_read_rate(Tensor data) -> float", boxed<read_rate>}};
}

const Registration registration(operators);

}  // namespace
}  // namespace tilewright::binding
