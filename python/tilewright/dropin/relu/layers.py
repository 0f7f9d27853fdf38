"""Layers for `kernelize`."""

from torch import Tensor, nn

from ..._gated import APART, apply_gate


class ReLU(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return apply_gate(x, None, "relu", None, APART, None)
