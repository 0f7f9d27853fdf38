// Everything that the kernels use and all instruction sets share. It must come before the target pragma.
// The build compiles each instruction set's source once per engine, with that engine's folder on the include path.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/memory.h"
#include "core/scalar.h"
#include "cpu/dispatch.h"
#include "cpu/simd/target.h"
#include "cpu/units/matrix_unit.h"
#include "kernels/prelude.h"
