"""What the mixture-of-experts drop-ins share."""

from collections.abc import Callable

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


def gate_of(activation: Activation, gated: bool = True) -> Callable[..., Tensor]:
    """`activation(g) * u`, or the activation itself. It is traced in every call, as its attributes may change."""
    return (lambda g, u: activation(g) * u) if gated else (lambda x: activation(x))


def counts_of(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def shift_groups(bin_ids: Tensor, ends: Tensor, starts: Tensor) -> Tensor:
    """Where each sorted position goes if the group that ends at `ends[e]` is moved to begin at `starts[e]`."""
    moves = starts - (ends - counts_of(ends))
    return torch.arange(len(bin_ids), device=bin_ids.device) + moves[bin_ids]
