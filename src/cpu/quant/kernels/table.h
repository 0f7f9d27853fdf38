// The kernels, written once and included in each instruction set's namespace. Each header builds on those before it.
#pragma once

// clang-format off
#include "cpu/simd/random.h"
#include "cpu/quant/kernels/floats.h"
#include "cpu/quant/kernels/stochastic.h"
#include "cpu/quant/kernels/encode.h"
#include "cpu/quant/kernels/transposed.h"
#include "cpu/quant/kernels/quantize.h"
#include "cpu/quant/kernels/dequantize.h"
// clang-format on

template <class Table>
const Table& table();

template <>
const QuantKernels& table<QuantKernels>() {  // NOLINT(misc-definitions-in-headers): included once per namespace
  // Only the builds that are chosen for float32 are ever asked.
  static constexpr QuantKernels kKernels = []<class R>(R) {
    if constexpr (std::is_same_v<R, float> && kPack == 1)
      return QuantKernels{kName, quant::quantize<R>, quant::dequantize<R>};
    return QuantKernels{kName};
  }(Real{});
  return kKernels;
}
