"""Layers for `kernelize`."""

from typing import Any

from torch import Tensor, nn

from ..._matmul import moe, route
from .._experts import gate_of


class ScatterMoEGatedMLP(nn.Module):
    """Reads `router`, `input_linear`, `output_linear` and `activation` from the module whose `forward` it replaces."""

    can_torch_compile = True

    def forward(self: Any, layer_input: Tensor) -> Tensor:
        x = layer_input.flatten(0, -2)
        weights, ids = route(self.router.layer(x), self.router.top_k, renormalize=True)
        out = moe(x, self.input_linear.weight, self.output_linear.weight, ids, weights, gate=gate_of(self.activation))
        return out.view(*layer_input.shape[:-1], out.shape[1])
