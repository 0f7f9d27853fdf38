// Each engine's kernels are built once per instruction set, and found through a table of functions.
#pragma once

#include <string_view>
#include <tuple>

#include "tilewright/tensor.h"

namespace tilewright::cpu {

struct Kernels;
struct MatmulKernels;
struct QuantKernels;
struct RowKernels;

template <class Table>
using TableGetter = const Table& (*)();

/// The tables of all engines, as compiled for one instruction set.
using KernelBuild =
    std::tuple<TableGetter<Kernels>, TableGetter<MatmulKernels>, TableGetter<QuantKernels>, TableGetter<RowKernels>>;

/// Returns the build for operands of `dtype` under the selected instruction set.
const KernelBuild& get_kernel_build(DType dtype);

/// What multiplies matrices of this dtype: a matrix unit, or else the build whose name is `kernels`.
std::string_view product_instructions(DType dtype, std::string_view kernels);

template <class Table>
const Table& table_for(DType dtype) {
  return std::get<TableGetter<Table>>(get_kernel_build(dtype))();
}

}  // namespace tilewright::cpu
