"""The names of the original's native module."""

from torch import Tensor

from ..._gated import APART, apply_gate


def relu(out: Tensor, input: Tensor) -> None:
    apply_gate(input, None, "relu", None, APART, out)
