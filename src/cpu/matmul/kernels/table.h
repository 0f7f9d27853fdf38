// The kernels, written once and included in each instruction set's namespace. Each header builds on those before it.
#pragma once

// clang-format off
#include "cpu/matmul/multiply.h"
#include "cpu/matmul/pack.h"
#include "cpu/matmul/kernels/blocks.h"
#include "cpu/matmul/kernels/dense_weights.h"
#include "cpu/matmul/kernels/streamed.h"
#include "cpu/matmul/kernels/packed.h"
#include "cpu/matmul/kernels/strips.h"
#include "cpu/matmul/kernels/in_place.h"
#include "cpu/simd/bytes.h"
#include "cpu/matmul/kernels/codes.h"
#include "cpu/matmul/kernels/scales.h"
#include "cpu/matmul/kernels/quantized_weights.h"
#include "cpu/matmul/kernels/code_steps.h"
#include "cpu/matmul/kernels/byte_steps.h"
#include "cpu/matmul/kernels/outliers.h"
#include "cpu/matmul/kernels/code_stream.h"
#include "cpu/matmul/kernels/integer_rows.h"
#include "cpu/matmul/kernels/integer_product.h"
#include "cpu/matmul/kernels/code_product.h"
#include "cpu/matmul/kernels/readers.h"
#include "cpu/matmul/kernels/epilogue.h"
#include "cpu/matmul/kernels/product.h"
#include "cpu/matmul/kernels/sums.h"
#include "cpu/simd/math.h"
#include "cpu/matmul/kernels/router.h"
// clang-format on

constexpr MatmulKernels kKernels = {
    .name = kName,
    .few_rows = few_rows,
    .tries_integers = tries_integers,
    .multiply = multiply_tasks,
    .sum_outer_products = sum_outer_products,
    .route = route_tokens,
    .sum_rows = sum_rows,
    .dot_rows = dot_rows,
};

template <class Table>
const Table& table();

template <>
const MatmulKernels& table<MatmulKernels>() {  // NOLINT(misc-definitions-in-headers): included once per namespace
  return kKernels;
}
