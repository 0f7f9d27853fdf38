"""Layers for `kernelize`."""

from torch import Tensor, nn

from . import _transformers


class apply_rotary_transformers(nn.Module):
    can_torch_compile = True

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        return _transformers.apply_rotary_transformers(q, k, cos, sin, unsqueeze_dim)
