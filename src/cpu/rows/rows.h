#pragma once

#include "core/row_jobs.h"
#include "tilewright/context.h"

namespace tilewright::cpu {

void gated(const GatedJob& job, const Context& context);
void norm(const NormJob& job, const Context& context);
void rotary(const RotaryJob& job, const Context& context);

}  // namespace tilewright::cpu
