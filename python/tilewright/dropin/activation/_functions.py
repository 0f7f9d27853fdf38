"""Each function writes into `out` and returns it. In the gated ones, x is [..., 2d], with halves a and b."""

from torch import Tensor

from ..._gated import APART, HALVES, SWAPPED_HALVES, apply_gate


def silu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """`silu(a) * b`."""
    return apply_gate(x, None, "swiglu", None, HALVES, out)


def mul_and_silu(out: Tensor, x: Tensor) -> Tensor:
    """`a * silu(b)`."""
    return apply_gate(x, None, "swiglu", None, SWAPPED_HALVES, out)


def gelu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """`gelu(a) * b`."""
    return apply_gate(x, None, "geglu", None, HALVES, out)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """`gelu_tanh(a) * b`."""
    return apply_gate(x, None, "geglu_tanh", None, HALVES, out)


def fatrelu_and_mul(out: Tensor, x: Tensor, threshold: float = 0.0) -> Tensor:
    """`where(a > threshold, a, 0) * b`."""
    return apply_gate(x, None, "fatrelu", (threshold,), HALVES, out)


def silu(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "silu", None, APART, out)


def gelu(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "gelu", None, APART, out)


def gelu_tanh(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "gelu_tanh", None, APART, out)


def gelu_new(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "gelu_tanh", None, APART, out)


def gelu_fast(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "gelu_tanh", None, APART, out)


def gelu_quick(out: Tensor, x: Tensor) -> Tensor:
    return apply_gate(x, None, "gelu_quick", None, APART, out)
