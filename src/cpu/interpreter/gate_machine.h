// Runs a gate over buffers of the kernels' floats: double for Float64 operands, and float for the rest.
#pragma once

#include <cstdint>

#include "cpu/interpreter/machine.h"
#include "expr/gate.h"

namespace tilewright::cpu {

template <class Real>
struct GateSlopes {
  const Real* value;
  const Real* by_gate;
  const Real* by_up;
};

/// One worker's. `gate` must outlive it. `u` may be null if the gate never reads it.
class GateMachine {
 public:
  static constexpr int kCapacity = Machine::kCapacity;
  /// Buffers are read and written up to their count rounded up to this.
  static constexpr int kPadding = 64;

  GateMachine(const Function& gate, GatePass pass, DType dtype, Arena& arena);

  /// `out` may be `g` or `u`.
  template <class Real>
  void value(const Real* g, const std::type_identity_t<Real>* u, Real* out, int64_t count) {
    for (int64_t at = 0; at < count; at += kCapacity) {
      run(g + at, u != nullptr ? u + at : u, out + at, count - at < kCapacity ? count - at : kCapacity);
    }
  }

  /// For GatePass::Slopes, and at most kCapacity elements. The results are valid until the next call.
  template <class Real>
  GateSlopes<Real> slopes(const Real* g, const std::type_identity_t<Real>* u, int64_t count) {
    run(g, u, nullptr, count);
    return {machine_.output<const Real>(0), machine_.output<const Real>(1), machine_.output<const Real>(2)};
  }

 private:
  void run(const void* g, const void* u, void* out, int64_t count);

  Machine machine_;
};

}  // namespace tilewright::cpu
