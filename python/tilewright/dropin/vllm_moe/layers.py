"""Layers for `kernelize`."""

from typing import Any

from torch import Tensor, nn

from ..._matmul import route
from .fused_moe import fused_experts


class Llama4TextMoe(nn.Module):
    """Reads `router`, `top_k`, `experts` and `shared_expert` from the module whose `forward` it replaces."""

    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x, experts = hidden_states.flatten(0, -2), self.experts
        logits = self.router(x)
        # Later versions of transformers give scores first.
        logits = logits[1] if isinstance(logits, tuple) else logits
        out = fused_experts(
            x,
            experts.gate_up_proj.mT,
            experts.down_proj.mT,
            *route(logits, self.top_k, scoring="sigmoid"),
            apply_router_weight_on_input=True,
            use_fp8_w8a8=experts.gate_up_proj.element_size() == 1,
            w1_scale=getattr(experts, "gate_up_proj_scale", None),
            w2_scale=getattr(experts, "down_proj_scale", None),
        )
        return out + self.shared_expert(x), logits.T
