// What the matmul kernels use that is built once, with baseline flags.
#pragma once

#include "core/codes.h"
#include "cpu/interpreter/gate_machine.h"
#include "cpu/matmul/jobs.h"
#include "cpu/matmul/rows.h"
