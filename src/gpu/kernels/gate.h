// Calls the struct that gpu::gate_source writes.
#pragma once

#include "expression.h"
#include "gate_words.h"

namespace tw {

struct GateSlopes {
  float value, by_gate, by_up;
};

template <class Gate>
TW_DEVICE float gate_value(const GateWords& words, float g, float u) {
  Word out[1];
  Gate::value({g, u}, words.x, nullptr, nullptr, out);
  return from_word<float>(out[0]);
}

template <class Gate>
TW_DEVICE GateSlopes gate_slopes(const GateWords& words, float g, float u) {
  Word out[3];
  Gate::slopes({g, u}, words.x, nullptr, nullptr, out);
  return {from_word<float>(out[0]), from_word<float>(out[1]), from_word<float>(out[2])};
}

}  // namespace tw
