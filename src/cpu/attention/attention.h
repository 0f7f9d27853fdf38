// Attention on the CPU, for arguments whose shapes, dtypes and devices are already checked.
#pragma once

#include <string>

#include "tilewright/attention.h"

namespace tilewright::cpu {

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context);
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& saved,
                        const AttentionGradients& gradients, const Context& context);
std::string explain_attention(const AttentionInputs& inputs, const Context& context, bool with_lse);

}  // namespace tilewright::cpu
