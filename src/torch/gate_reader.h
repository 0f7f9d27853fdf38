#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "expr/decode.h"
#include "expr/gate.h"

namespace tilewright::binding {

/// From an operator's "str gate, float[]? gate_numbers": a name, or a traced program. An activation has one input.
inline Function read_gate(std::string_view operation, std::string_view text, std::optional<std::vector<double>> numbers,
                          int inputs) {
  std::vector<double> floats = std::move(numbers).value_or(std::vector<double>());
  if (text.contains(';')) {
    return {expr::decode(text, expr::Role::Gate), {.floats = std::move(floats)}};
  }
  try {
    require(inputs == 2 || floats.empty(), "a named activation takes no numbers");
    return inputs == 2 ? named_gate(text, std::move(floats)) : named_activation(text);
  } catch (const std::invalid_argument& error) {
    fail(operation, ": ", std::string_view(error.what()));
  }
}

}  // namespace tilewright::binding
