// What the rows kernels use that is built once, with baseline flags.
#pragma once

#include "cpu/interpreter/gate_machine.h"
#include "cpu/rows/row_kernels.h"
