"""Stands in for the Hub's `kernels-community/relu`."""

from torch import Tensor

from ..._gated import APART, apply_gate
from . import layers, ops

__all__ = ["layers", "ops", "relu"]


def relu(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`, in `out` if that is given."""
    return apply_gate(x, None, "relu", None, APART, out)
