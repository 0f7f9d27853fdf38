#include "cpu/interpreter/gate_machine.h"

#include "core/scalar.h"
#include "cpu/kernels.h"

namespace tilewright::cpu {
namespace {

struct GateRoutine {
  Routine routine;
  bool wide;
};

Machine machine_for(const Function& gate, GatePass pass, DType dtype, Arena& arena) {
  const auto& [routine, wide] = gate.definition->derived<GateRoutine>({static_cast<int>(pass)}, [&] {
    const expr::LoweredGate& lowered = expr::lower_gate(gate, pass);
    return GateRoutine{Routine(lowered.program), lowered.wide || !gate.definition->double_nodes().empty()};
  });
  return {kernels_for(dtype).interpreter, routine, gate.parameters, wide || dtype == DType::Float64, arena};
}

}  // namespace

GateMachine::GateMachine(const Function& gate, GatePass pass, DType dtype, Arena& arena)
    : machine_(machine_for(gate, pass, dtype, arena)) {}

void GateMachine::run(const void* g, const void* u, void* out, int64_t count) {
  if (count == 0) return;
  machine_.input(expr::kGateInput) = {g, Source::Layout::Grid};
  machine_.input(expr::kUpInput) = {u, Source::Layout::Grid};
  machine_.run(static_cast<int>(ceil_div(count, machine_.lanes())), out);
}

}  // namespace tilewright::cpu
