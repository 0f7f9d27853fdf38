"""Layers for `kernelize`."""

from typing import Any

from torch import Tensor, nn

from ..._norm import rms_norm


class RMSNorm(nn.Module):
    """Reads `weight` and `variance_epsilon` from the module whose `forward` it replaces."""

    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)
