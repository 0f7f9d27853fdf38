// The kernels, written once and included in each instruction set's namespace. Each header builds on those before it.
#pragma once

// clang-format off
#include "cpu/rows/kernels/blocks.h"
#include "cpu/rows/kernels/staging.h"
#include "cpu/rows/kernels/gate_table.h"
#include "cpu/rows/kernels/ramp.h"
#include "cpu/rows/kernels/gated.h"
#include "cpu/rows/kernels/norm.h"
#include "cpu/rows/kernels/rotary.h"
// clang-format on

constexpr RowKernels kRowKernels = {
    .name = kName,
    .gated = rows::gated,
    .norm = rows::norm,
    .norm_backward = rows::norm_backward,
    .finish_weight_gradient = rows::finish_weight_gradient,
    .rotary = rows::rotary,
};

template <class Table>
const Table& table();

template <>
const RowKernels& table<RowKernels>() {  // NOLINT(misc-definitions-in-headers): included once per namespace
  return kRowKernels;
}
