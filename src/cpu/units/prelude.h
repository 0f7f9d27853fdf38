// What a matrix unit's source needs before it switches to its instruction set.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/simd/target.h"
#include "cpu/units/matrix_unit.h"
