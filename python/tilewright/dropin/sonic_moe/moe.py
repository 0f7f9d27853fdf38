"""The layer as a module."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..scattermoe import ParallelExperts
from .enums import ActivationType, KernelBackendMoE, is_glu
from .functional import moe_TC_softmax_topk_layer


class MoE(nn.Module):
    def __init__(
        self,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        intermediate_size: int,
        activation_function: ActivationType,
        add_bias: bool,
        std: float,
    ) -> None:
        super().__init__()
        self.num_experts, self.top_k, self.stream_id = num_experts, num_experts_per_tok, None
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation_function = ActivationType(activation_function)
        columns = intermediate_size * (2 if is_glu(self.activation_function) else 1)
        self.router = nn.Linear(hidden_size, num_experts, bias=False)
        self.c_fc = ParallelExperts(num_experts, hidden_size, columns, add_bias)
        self.c_proj = ParallelExperts(num_experts, intermediate_size, hidden_size, add_bias)
        for experts in (self.c_fc, self.c_proj):
            nn.init.normal_(experts.weight, std=std)

    def forward(
        self,
        hidden_states: Tensor,
        kernel_backend_moe: KernelBackendMoE = KernelBackendMoE.sonicmoe,
        is_inference_mode: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result and, unless `is_inference_mode`, the load-balancing loss."""
        out, logits, counts = moe_TC_softmax_topk_layer(
            hidden_states.flatten(0, -2),
            self.router.weight,
            self.c_fc.weight.permute(1, 2, 0),
            self.c_fc.bias,
            self.c_proj.weight.permute(1, 2, 0),
            self.c_proj.bias,
            self.top_k,
            self.stream_id,
            self.activation_function,
        )
        out = out.view(hidden_states.shape)
        if is_inference_mode:
            return out, None
        shares = [normalize(x, p=1, dim=0) for x in (logits.softmax(1, torch.float32).sum(0), counts.float())]
        return out, self.num_experts * (shares[0] * shares[1]).sum()
