// Attention on a GPU, for arguments whose shapes, dtypes and devices are already checked. Nothing here waits for it.
#pragma once

#include <string>

#include "gpu/runtime/device.h"
#include "tilewright/attention.h"

namespace tilewright::gpu {

void attention(Gpu& gpu, const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context);
void attention_backward(Gpu& gpu, const AttentionInputs& inputs, const AttentionOutputs& saved,
                        const AttentionGradients& gradients, const Context& context);
std::string explain_attention(Gpu& gpu, const AttentionInputs& inputs, const Context& context);

}  // namespace tilewright::gpu
