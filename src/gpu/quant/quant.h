#pragma once

#include <string>

#include "core/quantize.h"
#include "gpu/gate_source.h"
#include "gpu/kernels/quant/arguments.h"
#include "gpu/runtime/device.h"

namespace tilewright::gpu {

void quantize(Gpu& gpu, const QuantizeJob& job, const Context& context);
void dequantize(Gpu& gpu, const Weights& codes, const TensorView& out, const Context& context);

tw::CodeScales scales_of(const Quantization& format);
/// Members of C: Code, Scale and kHasOffsets.
std::string code_types(const Weights& codes);

}  // namespace tilewright::gpu
