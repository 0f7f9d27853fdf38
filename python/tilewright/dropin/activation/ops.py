"""The names of the original's native module."""

from torch import Tensor

from . import _functions


def fatrelu_and_mul(out: Tensor, input: Tensor, threshold: float) -> None:
    _functions.fatrelu_and_mul(out, input, threshold)


def gelu(out: Tensor, input: Tensor) -> None:
    _functions.gelu(out, input)


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    _functions.gelu_and_mul(out, input)


def gelu_fast(out: Tensor, input: Tensor) -> None:
    _functions.gelu_fast(out, input)


def gelu_new(out: Tensor, input: Tensor) -> None:
    _functions.gelu_new(out, input)


def gelu_quick(out: Tensor, input: Tensor) -> None:
    _functions.gelu_quick(out, input)


def gelu_tanh(out: Tensor, input: Tensor) -> None:
    _functions.gelu_tanh(out, input)


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    _functions.gelu_tanh_and_mul(out, input)


def mul_and_silu(out: Tensor, input: Tensor) -> None:
    _functions.mul_and_silu(out, input)


def silu(out: Tensor, input: Tensor) -> None:
    _functions.silu(out, input)


def silu_and_mul(out: Tensor, input: Tensor) -> None:
    _functions.silu_and_mul(out, input)
