// From a gate to the programs that kernels run.
#pragma once

#include <string_view>

#include "expr/definition.h"
#include "tilewright/gate.h"

namespace tilewright {

/// Which outputs a lowered gate has.
enum class GatePass : uint8_t {
  Value,
  Slopes,  ///< The value, its derivative by g, and its derivative by u.
};

}  // namespace tilewright

namespace tilewright::expr {

/// A gate's inputs take the places of the two that vary per pair in attention, so every pass treats them alike.
inline constexpr Input kGateInput = Input::Score;
inline constexpr Input kUpInput = Input::Upstream;
/// They travel in a GPU kernel's argument.
inline constexpr size_t kMaxGateNumbers = 32;

/// Throws unless `gate` was built as a gate or an activation, and has its numbers.
void check_gate(std::string_view operation, const Function& gate);

inline bool reads_up(const Function& gate) { return gate.definition->program().reads(kUpInput); }

/// The activation a, if the gate is `a(g) * u`, or else none.
Function activation_factor(const Function& gate);

struct LoweredGate {
  Program program;
  bool wide;  ///< Its integers may not fit int32.
};

/// It lives as long as the gate's definition.
const LoweredGate& lower_gate(const Function& gate, GatePass pass);

}  // namespace tilewright::expr
