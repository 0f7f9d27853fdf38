#include "gpu/gate_source.h"

#include <algorithm>

#include "core/error.h"
#include "expr/emit.h"

namespace tilewright::gpu {

static_assert(sizeof(tw::GateWords) == expr::kMaxGateNumbers * sizeof(int64_t));

const std::string& gate_source(const Function& gate, bool approximate) {
  return gate.definition->derived<std::string>({static_cast<int>(approximate)}, [&] {
    const auto member = [&](std::string_view name, GatePass pass) {
      const expr::LoweredGate& lowered = expr::lower_gate(gate, pass);
      return expr::emit(lowered.program, name, {gate.parameters, {}, lowered.wide, approximate});
    };
    return concat("struct Gate {\n", member("value", GatePass::Value), member("slopes", GatePass::Slopes), "};\n");
  });
}

tw::GateWords gate_words(const Function& gate) {
  tw::GateWords words{};
  std::ranges::copy(expr::parameter_words(gate, {}, nullptr), words.x);
  return words;
}

}  // namespace tilewright::gpu
