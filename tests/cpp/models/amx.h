#pragma once

#include "cpu/units/matrix_unit.h"

namespace tilewright::cpu {

/// The AMX tile code, on instructions emulated in software.
extern const MatrixUnit amx_model_unit;

}  // namespace tilewright::cpu
