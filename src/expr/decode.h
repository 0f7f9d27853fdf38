// Reads the text that the Python tracer writes. docs/architecture.md describes the format.
#pragma once

#include <memory>
#include <string_view>

#include "expr/definition.h"

namespace tilewright::expr {

/// Equal texts share one definition, and so one analysis. Malformed text throws std::invalid_argument.
std::shared_ptr<const Definition> decode(std::string_view text, Role role);

}  // namespace tilewright::expr
